"""A call that breaks off says when and why, and keeps the tokens that the agent may go on from."""

import asyncio
import json
import time

import httpx
import pytest
from starlette.responses import JSONResponse

from rollstitch.capture.middleware import CaptureMiddleware
from rollstitch.capture.recorder import Recorder
from tests.capture.fake_vllm import recorded
from tests.capture.support import AUTHORIZED, CHAT, captured, dispositions, post, with_middleware
from tests.engines.recordings import VLLM
from tests.support import codes, trained_tokens

STREAM = "chat-tool-call"
PROMPT, [(IDS, _)] = recorded(f"{STREAM}-stream")
TOO_LONG = "This model's maximum context length is 2048 tokens. However, your prompt contains 3000 input tokens"


def events_for(tokens):
    counts = [len(event["choices"][0].get("token_ids") or ()) for event in VLLM[f"{STREAM}-stream"].events[:-1]]
    return next(end for end in range(len(counts)) if sum(counts[:end]) == tokens)


async def stream_until(url, tokens):
    request, got = CHAT | {"stream": True, "return_token_ids": True}, 0
    async with httpx.AsyncClient(headers=AUTHORIZED) as http, http.stream("POST", url, json=request) as reply:
        async for line in reply.aiter_lines():
            got += '"token_ids":[' in line.replace("prompt_token_ids", "")
            if got == tokens:
                return


async def resume(client, url, engine, kept):
    """The next call's prompt goes on from ``kept``."""

    def with_prompt(events):
        events[0]["prompt_token_ids"] = PROMPT + kept
        events[0]["usage"]["prompt_tokens"] = len(PROMPT + kept)
        return events

    engine.recording, engine.pause_at, engine.edit = "chat-eos", None, with_prompt
    await captured(client, url, CHAT)
    return await client.seal("r", wait_seconds=30)


@pytest.mark.parametrize("cause", ["disconnect", "error", "crash"])
@pytest.mark.parametrize("kept", [8, 5, 0])
async def test_streamed_tokens_train_if_all_are_kept_and_mask_if_only_some_are(front, engine, client, cause, kept):
    url, engine.recording, cut = f"{client.base_url(front, 'r')}/chat/completions", STREAM, events_for(8)
    if cause == "disconnect":
        engine.pause_at = cut
        await stream_until(url, 8)
        await asyncio.wait_for(engine.stopped.wait(), 30)
    elif cause == "error":
        engine.edit = lambda events: [*events[:cut], {"error": {"message": "out of memory"}}]
        await post(url, CHAT | {"stream": True})
    else:
        engine.edit = lambda events: [*events[:cut], RuntimeError("the engine died")]
        with pytest.raises(httpx.RemoteProtocolError):
            await post(url, CHAT | {"stream": True})
    trajectory = await resume(client, front, engine, IDS[:kept])
    if kept == 5:
        assert trajectory.mask_sample
    else:
        assert trained_tokens(trajectory) == IDS[:kept] + recorded("chat-eos")[1][0][0]
        assert trajectory.ending == "completed"


@pytest.mark.parametrize(
    ("cause", "is_stored"), [("the agent leaves", True), ("the server stops", True), ("the server stops", False)]
)
@pytest.mark.parametrize("kept", [len(IDS), 5, 0])
async def test_a_stream_that_is_cut_while_its_capture_is_stored_still_counts_as_read(
    server, engine, client, run, monkeypatch, cause, is_stored, kept
):
    messages, store = asyncio.Queue(), Recorder.capture

    async def interrupted(recorder, captures):
        if is_stored:
            await store(recorder, captures)
        if cause == "the agent leaves":
            messages.put_nowait({"type": "http.disconnect"})
        else:
            call.cancel()
        await asyncio.sleep(0.01)

    async def discard(_):
        pass

    middleware, engine.recording = CaptureMiddleware(engine, url=server.url, run=run), STREAM
    headers = [(b"authorization", AUTHORIZED["authorization"].encode())]
    scope = {"type": "http", "method": "POST", "path": "/rollouts/r/v1/chat/completions", "headers": headers}
    messages.put_nowait({"type": "http.request", "body": json.dumps(CHAT | {"stream": True}).encode()})
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "capture", interrupted)
        await asyncio.wait([call := asyncio.create_task(middleware(scope, messages.get, discard))])
    await middleware.close()
    async with with_middleware(engine, server) as url:
        trajectory = await resume(client, url, engine, IDS[:kept])
    if kept == 5:
        assert codes(trajectory) == ["reply_kept_in_part"]
    else:
        assert trained_tokens(trajectory) == IDS[:kept] + recorded("chat-eos")[1][0][0]


@pytest.mark.parametrize(("asked", "model"), [("m", "m"), ("m" * 1001, None), (7, None)])
async def test_a_cancel_names_the_model_if_that_is_a_name(rollout_url, engine, client, asked, model):
    engine.recording = "error-too-long"
    await post(f"{rollout_url}/v1/chat/completions", CHAT | {"model": asked})
    cancel = (await client.captures("r")).records[-1]
    assert (cancel.kind, cancel.model) == ("cancel", model)


async def test_streamed_tokens_that_cannot_be_captured_mask(rollout_url, engine, client):
    def spoiled(events):
        events[1]["choices"][0]["logprobs"] = None
        return [*events[:3], {"error": {"message": "out of memory"}}]

    engine.edit = spoiled
    await post(f"{rollout_url}/v1/chat/completions", CHAT | {"stream": True})
    assert "call_lost" in codes(await client.seal("r"))


@pytest.mark.parametrize(
    ("message", "headers", "ending"),
    [(TOO_LONG, {}, "truncated"), ("no such tool", {}, "aborted"), (TOO_LONG, {"x-side-call": "true"}, "completed")],
)
async def test_a_last_call_that_the_engine_refuses_sets_the_ending(front, engine, client, message, headers, ending):
    await captured(client, front, CHAT)
    engine.response, started = JSONResponse({"error": {"message": message}}, 400), time.time()
    await post(f"{client.base_url(front, 'r')}/chat/completions", CHAT, headers)
    assert started < (await client.captures("r")).records[-1].created_at < time.time()
    trajectory = await client.seal("r")
    assert (dispositions(trajectory), trajectory.ending) == (["cancelled", "trained"], ending)
