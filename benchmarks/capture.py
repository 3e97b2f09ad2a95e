"""The time that the capture middleware adds to an `agent` call. This row needs no peers.

The engine is a function that hands over prepared vLLM bytes, and its own time is subtracted. The service is a real
process. The baseline is one orjson parse of the same reply (of each event, in a stream), plus two pushes by the
client: a `begin`, and the capture as numpy arrays. Each figure is the median call of a rollout.
"""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import orjson

from benchmarks.command import Options, main
from benchmarks.process import serving
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides.ours import check_trajectories
from benchmarks.timing import Figures, Stopwatch, fresh_ids, medians
from benchmarks.workloads import AGENT, HEADS, Call, Rollout, generate
from rollstitch import AsyncClient
from rollstitch.capture.asgi import respond
from rollstitch.capture.middleware import CaptureMiddleware

TARGET = Target(2, 1.2, at_most=True)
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


async def call_through(app, rollout_id: str, exchange: Exchange) -> None:
    unread = [{"type": "http.request", "body": exchange.request}]

    async def receive() -> dict:
        return unread.pop() if unread else await asyncio.Future()

    async def send(_: dict) -> None:
        pass

    path = f"/rollouts/{rollout_id}/v1/chat/completions"
    await app({"type": "http", "method": "POST", "path": path, "headers": [], "exchange": exchange}, receive, send)


async def seconds_of(work: Awaitable) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def ours(app: CaptureMiddleware, client: AsyncClient, rollout: Rollout, exchanges: list[Exchange]) -> Figures:
    (id_,) = fresh_ids(1)
    with Stopwatch(1).phase("rollout"):
        added = [
            await seconds_of(call_through(app, id_, each)) - await seconds_of(call_through(engine, id_, each))
            for each in exchanges
        ]
    check_trajectories([rollout], [await client.seal(id_)])
    return {"added": statistics.median(added)}


async def baseline(client: AsyncClient, rollout: Rollout, exchanges: list[Exchange]) -> Figures:
    async def parse(exchange: Exchange) -> None:
        for document in exchange.documents:
            orjson.loads(document)

    async def push(call: Call) -> None:
        await client.push({"kind": "begin", "rollout_id": id_, "model_call_id": call.id})
        await client.push(call.record(id_))

    (id_,) = fresh_ids(1)
    with Stopwatch(1).phase("rollout"):
        times = [
            (await seconds_of(parse(exchange)), await seconds_of(push(call)))
            for call, exchange in zip(rollout.calls, exchanges, strict=True)
        ]
    check_trajectories([rollout], [await client.seal(id_)])
    parses, pushes = zip(*times, strict=True)
    return {"parse": statistics.median(parses), "pushes": statistics.median(pushes)}


async def measure(options: Options) -> AsyncIterator[Row]:
    for workload in options.workloads:
        (rollout,) = generate(replace(workload, at_once=1), options.seed)
        for stream in (False, True):
            exchanges = [exchange_for(call, stream) for call in rollout.calls]
            with serving(options.new_store()) as server:
                app = CaptureMiddleware(engine, url=server.url, run="default", engine="vllm", heads=workload.head_size)
                async with AsyncClient(server.url) as client:
                    sides = {
                        "ours": partial(ours, app, client, rollout, exchanges),
                        "baseline": partial(baseline, client, rollout, exchanges),
                    }
                    figures = await medians(sides, options.repeats)
                await app.close()
            added, parse, pushes = figures["ours"]["added"], *figures["baseline"].values()
            yield Row(
                f"capture `{workload.name}`, {'streamed' if stream else 'plain'}: added to a call",
                milliseconds(added),
                f"{milliseconds(parse)} to parse, {milliseconds(pushes)} to push",
                added / (parse + pushes),
                TARGET,
            )


if __name__ == "__main__":
    main(__doc__, {"capture": measure}, [AGENT, HEADS])
