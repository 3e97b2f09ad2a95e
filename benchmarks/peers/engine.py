"""An engine that takes no time: it hands over the bytes that vLLM would have sent, prepared in advance."""

import sys
from dataclasses import dataclass

import numpy as np
import orjson

from benchmarks.harness.servers import serve_app
from benchmarks.harness.workloads import AGENT, Call, Rollout, one_rollout
from rollstitch.capture.asgi import respond

FRAME = {"id": "chatcmpl-867f20fd3e07e2e4", "created": 1798873413, "model": "policy"}
WORD = " the"  # every token's text


@dataclass(frozen=True, slots=True)
class Exchange:
    request: bytes
    documents: list[bytes]  # the reply, or the data of each event
    pieces: list[bytes]  # as the engine sends them


def _entry(token: str, logprob: float, **more: object) -> dict:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode()), **more}


def _entries(call: Call) -> list[dict]:
    ids, logprobs = call.generation.tolist(), call.logprobs.tolist()
    if not (heads := call.fields.get("top_logprobs")):
        return [_entry(WORD, logprob, top_logprobs=[]) for logprob in logprobs]
    tops = [
        _entry(f"token_id:{id_}", p) for id_, p in zip(heads["ids"].tolist(), heads["logprobs"].tolist(), strict=True)
    ]
    rows = [tops[end - count : end] for end, count in zip(np.cumsum(heads["counts"]), heads["counts"], strict=True)]
    return [
        _entry(WORD, logprob, top_logprobs=row) | {"token": f"token_id:{id_}"}
        for id_, logprob, row in zip(ids, logprobs, rows, strict=True)
    ]


def exchange_for(call: Call, stream: bool) -> Exchange:
    prompt, ids, entries = call.prompt.tolist(), call.generation.tolist(), _entries(call)
    messages = [{"role": "user", "content": WORD * 600}] * (len(prompt) // 600)
    request = orjson.dumps({"model": "policy", "messages": messages, "stream": stream})
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": call.end}
    if not stream:
        choice = {"index": 0, "message": {"role": "assistant", "content": WORD * len(ids)}, "finish_reason": "stop"}
        choice |= {"logprobs": {"content": entries}, "token_ids": ids}
        reply = orjson.dumps(FRAME | {"choices": [choice], "usage": usage, "prompt_token_ids": prompt})
        return Exchange(request, [reply], [reply])
    frame, part = FRAME | {"object": "chat.completion.chunk"}, {"index": 0, "logprobs": None, "finish_reason": None}
    events = [frame | {"choices": [part | {"delta": {"role": "assistant"}}], "prompt_token_ids": prompt}]
    for id_, entry in zip(ids, entries, strict=True):
        choice = part | {"delta": {"content": WORD}, "logprobs": {"content": [entry]}, "token_ids": [id_]}
        events.append(frame | {"choices": [choice]})
    events[-1]["choices"][0]["finish_reason"] = "stop"
    documents = [*map(orjson.dumps, events), orjson.dumps(frame | {"choices": [], "usage": usage})]
    return Exchange(request, documents, [b"data: %b\n\n" % data for data in [*documents, b"[DONE]"]])


async def engine(scope, receive, send) -> None:
    await receive()
    if any(name == b"x-rollstitch-probe" for name, _ in scope["headers"]):  # asked once, whatever the answer
        await respond(send, 400, [], b"")
        return
    pieces = scope["exchange"].pieces
    kind = b"text/event-stream" if len(pieces) > 1 else b"application/json"
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": piece is not pieces[-1]})


def proxied_calls(seed: int) -> tuple[Rollout, dict[bool, list[Exchange]]]:
    """One `agent` rollout and its exchanges, by whether they stream."""
    rollout = one_rollout(AGENT, seed)
    return rollout, {stream: [exchange_for(call, stream) for call in rollout.calls] for stream in (False, True)}


def _serve(seed: int) -> None:
    """It is told by the bearer token which reply to give, since the proxy passes that on."""
    _, exchanges = proxied_calls(seed)

    async def app(scope, receive, send) -> None:
        if scope["path"] == "/health":
            await respond(send, 200, [], b"")
            return
        _, stream, turn = dict(scope["headers"])[b"authorization"].split()

        async def whole_request() -> None:
            while (await receive()).get("more_body"):
                pass

        await engine(scope | {"exchange": exchanges[stream == b"True"][int(turn)]}, whole_request, send)

    serve_app(app)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
