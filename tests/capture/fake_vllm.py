"""An engine that replays vLLM's recordings, and like vLLM gives ids, logprobs and usage only when it is asked."""

import asyncio
import base64
import io
import json

import numpy as np
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.capture.fake_sampler import FakeSampler
from tests.engines.recordings import VLLM

KEY = "engine-key"


def recorded(name):
    """The prompt, and the ids and logprobs of each choice."""
    prompt, choices = None, {}
    for event in VLLM[name].events:
        prompt = prompt or event.get("prompt_token_ids") or event["choices"][0]["prompt_token_ids"]
        for choice in event["choices"]:
            ids, logprobs = choices.setdefault(choice["index"], ([], []))
            ids += choice.get("token_ids") or ()
            given = choice["logprobs"] or {}
            logprobs += given.get("token_logprobs") or [entry["logprob"] for entry in given.get("content", ())]
    return prompt, [choices[index] for index in sorted(choices)]


def routes_for(tokens):
    return (np.arange((tokens - 1) * 6) % 61).astype(np.uint8).reshape(-1, 3, 2)


class FakeVllm:
    def __init__(self):
        self.recording = "chat-eos"  # a stream is answered with its streamed twin
        self.requests = []  # less the probes, which the sampler answers
        self.sampler = FakeSampler()
        self.edit = lambda events: events
        self.response = None  # takes the place of the recording
        self.has_routes = False
        self.pause_at = None  # the index of the event that waits for `resume`
        self.paused, self.resume, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for step in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{step}.complete"})
            return
        response = await self._answer(Request(scope, receive))
        await response(scope, receive, send)

    async def health(self):
        return Response()

    async def _answer(self, request):
        if (
            request.url.path.startswith(("/v1", "/inference"))
            and request.headers.get("authorization") != f"Bearer {KEY}"
        ):
            return JSONResponse({"error": "Unauthorized"}, 401)
        if request.url.path == "/health":
            return await self.health()
        if "x-rollstitch-probe" in request.headers:
            return await self.sampler.answer(request)
        if request.method == "GET":
            return JSONResponse({"object": "list", "data": [], "path": request.url.path})
        request.asked = await request.json()
        self.requests.append(request)
        if self.response is not None:
            return self.response
        is_stream = request.asked.get("stream")
        recording = VLLM[self.recording + "-stream" * bool(is_stream)]
        if recording.status != 200:
            return Response(recording.response, recording.status, media_type="application/json")
        events = self.edit(self._as_asked(recording.events, request.asked))
        if is_stream:
            return StreamingResponse(self._stream(events), media_type="text/event-stream")
        if self.pause_at is not None:
            self.paused.set()
            waits = [asyncio.create_task(self.resume.wait()), asyncio.create_task(request.receive())]
            for pending in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
                pending.cancel()
            if not self.resume.is_set():
                self.stopped.set()
        return JSONResponse(events[0])

    async def _stream(self, events):
        try:
            for index, event in enumerate(events):
                if index == self.pause_at:
                    self.paused.set()
                    await self.resume.wait()
                if isinstance(event, Exception):
                    raise event
                yield f"data: {json.dumps(event)}\n\n"
            yield "data: [DONE]\n\n"
        except asyncio.CancelledError:
            self.stopped.set()
            raise

    def _as_asked(self, events, asked):
        # Each earlier reply in the chat lengthens the prompt, as a template would.
        prompt, [(ids, _), *others] = recorded(self.recording)
        prompt += [*ids, 198] * sum(message["role"] == "assistant" for message in asked.get("messages", ()))
        generated = len(ids) + sum(len(other) for other, _ in others)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": generated, "total_tokens": len(prompt) + generated}
        events = [event for event in events if event["choices"]]
        for event in events:
            for holder in (event, *event["choices"]):
                if holder.get("prompt_token_ids"):
                    holder["prompt_token_ids"] = prompt if asked.get("return_token_ids") else None
            for choice in event["choices"]:
                _narrow(choice, asked)
        if not asked.get("stream"):
            events[0]["usage"] = usage
            if self.has_routes:
                np.save(file := io.BytesIO(), routes_for(len(prompt) + len(ids)))
                events[0]["choices"][0]["routed_experts"] = base64.b64encode(file.getvalue()).decode()
            return events
        if not asked.get("return_token_ids"):
            if "sampling_params" in asked:
                del events[0]["prompt_token_ids"]
            events = [event for event in events if not _is_silent(event["choices"][0])]
        events[-1].pop("system_fingerprint", None)
        if (asked.get("stream_options") or {}).get("include_usage"):
            frame = {name: events[0][name] for name in ("id", "object", "created", "model") if name in events[0]}
            events.append(frame | {"choices": [], "usage": usage})
        events[-1]["system_fingerprint"] = "vllm"
        return events


def _is_silent(choice):
    return choice.get("delta") == {} and not choice["logprobs"] and not choice["finish_reason"]


def _narrow(choice, asked):
    sampling = asked.get("sampling_params")
    if not (asked.get("return_token_ids") or sampling is not None) and "token_ids" in choice:
        choice["token_ids"] = None
    wanted, logprobs = (sampling or asked).get("logprobs"), choice["logprobs"]

    def name(token):
        return token if asked.get("return_tokens_as_token_ids") else token.replace("token_id:", "word")

    if wanted is None or wanted is False or not logprobs:
        choice["logprobs"] = None
    elif sampling:
        for entry in logprobs["content"]:
            del entry["top_logprobs"][max(wanted, 1) :]
    elif "content" in logprobs:
        for entry in logprobs["content"]:
            if not asked.get("return_tokens_as_token_ids"):
                entry["token"] = bytes(entry["bytes"]).decode()
            row = entry["top_logprobs"][: asked.get("top_logprobs") or 0]
            entry["top_logprobs"] = [top | {"token": name(top["token"])} for top in row]
    else:
        logprobs["tokens"] = list(map(name, logprobs["tokens"]))
        for index, row in enumerate(logprobs["top_logprobs"]):
            kept = [next(iter(row)), *sorted(row, key=row.get, reverse=True)[:wanted]]
            logprobs["top_logprobs"][index] = {name(token): row[token] for token in kept}
