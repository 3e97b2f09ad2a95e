"""Whatever fails, the rollout is whole or masked, and the agent is told the truth."""

import asyncio
import gzip
import re
import signal

import httpx
import openai
import pytest
from starlette.responses import Response

from rollstitch import AsyncClient
from rollstitch.capture.middleware import CaptureMiddleware
from tests.capture.fake_vllm import recorded
from tests.capture.support import (
    AUTHORIZED,
    CHAT,
    ProxyProcess,
    agent_at,
    complete,
    dispositions,
    listen,
    post,
    proxy_of,
    serving,
    url_of,
    with_middleware,
)
from tests.support import codes, trained_tokens

ERROR = {"error": {"message": "out of memory", "type": "InternalServerError", "code": 500}}


async def test_a_disconnect_cancels_the_call_and_stops_the_engine(agent, engine, client, stream):
    engine.pause_at = 3
    call = asyncio.create_task(complete(agent, stream))
    await engine.paused.wait()
    call.cancel()
    await asyncio.wait_for(engine.stopped.wait(), 30)
    assert dispositions(await client.seal("r", wait_seconds=30)) == ["cancelled"]


async def test_an_engine_error_is_relayed_and_the_retry_trains(agent, engine, client):
    engine.recording = "error-too-long"
    with pytest.raises(openai.BadRequestError, match="max"):
        await complete(agent, False)
    engine.recording = "chat-eos"
    await complete(agent, False)
    assert dispositions(await client.seal("r")) == ["cancelled", "trained"]


async def test_after_an_error_event_no_choice_finishes(agent, engine, client):
    engine.recording, engine.edit = "chat-n2", lambda events: [*events[:-2], ERROR]
    finished = []
    with pytest.raises(openai.APIError, match="out of memory"):
        async for chunk in await agent.chat.completions.create(**CHAT, n=2, stream=True):
            finished += filter(None, [choice.finish_reason for choice in chunk.choices])
    assert finished == []
    assert dispositions(await client.seal("r")) == ["cancelled"] * 2


@pytest.mark.parametrize("failing", [0, 1])
async def test_a_choice_that_fails_takes_the_others_with_it(rollout_url, engine, client, stream, failing):
    def with_a_failure(events):
        ends = [choice for event in events for choice in event["choices"] if choice.get("finish_reason")]
        ends[failing]["finish_reason"] = "error"
        return events

    engine.recording, engine.edit = "chat-n2", with_a_failure
    response = await post(f"{rollout_url}/v1/chat/completions", CHAT | {"n": 2, "stream": stream})
    assert "error" in response.text
    assert set(re.findall(r'"finish_reason":"(\w+)"', response.text)) <= {"error"}
    assert dispositions(await client.seal("r")) == ["cancelled"] * (1 + stream)


async def test_an_unreadable_event_keeps_its_place_in_the_stream(rollout_url, engine):
    events = [b'{"choices":[{"index":0,"delta":{"content":"a"},"score":%b}]}' % each for each in (b"1", b"NaN", b"3")]
    body = b"".join(b"data: %b\n\n" % event for event in events)
    engine.response = Response(body, media_type="text/event-stream")
    assert (await post(f"{rollout_url}/v1/chat/completions", CHAT | {"stream": True})).content == body


async def test_a_call_that_its_server_cancels_does_not_mask(server, engine, client, run):
    middleware, engine.pause_at = CaptureMiddleware(engine, url=server.url, run=run), 3
    async with httpx.AsyncClient(transport=httpx.ASGITransport(middleware), headers=AUTHORIZED) as http:
        request = CHAT | {"stream": True}
        call = asyncio.create_task(http.post("http://engine/rollouts/r/v1/chat/completions", json=request))
        await engine.paused.wait()
        call.cancel()
        await asyncio.wait([call])
    await middleware.close()
    assert dispositions(await client.seal("r")) == ["cancelled"]


async def test_an_engine_that_dies_in_mid_stream_fails_the_agent_too(rollout_url, engine, client):
    engine.edit = lambda events: [*events[:3], RuntimeError("the engine died")]
    with pytest.raises(httpx.RemoteProtocolError):
        await post(f"{rollout_url}/v1/chat/completions", CHAT | {"stream": True})
    assert dispositions(await client.seal("r")) == ["cancelled"]


async def test_an_uncapturable_reply_reaches_the_agent_and_masks(agent, engine, client, stream):
    def without_an_id(events):
        events[stream]["choices"][0]["token_ids"].pop()
        return events

    engine.edit = without_an_id
    reply = await complete(agent, stream)
    assert (reply.choices[0].message.content, reply.choices[0].logprobs) == ("2 + 3 = 5", None)
    assert "call_lost" in codes(await client.seal("r"))


@pytest.mark.parametrize(
    ("body", "kind", "encoding"),
    [
        (b"<html>", "text/html", "identity"),
        (b'{"choices": 7}', "application/json", "identity"),
        (b"data: nonsense\n\ndata: [1]\n\n", "text/event-stream", "identity"),
        (b"data: {}\n\n", "text/event-stream", "gzip"),
    ],
)
async def test_an_unreadable_reply_reaches_the_agent_as_it_is(rollout_url, engine, client, body, kind, encoding):
    sent = gzip.compress(body) if encoding == "gzip" else body
    engine.response = Response(sent, media_type=kind, headers={"content-encoding": encoding})
    assert (await post(f"{rollout_url}/v1/chat/completions", CHAT)).content == body
    assert "call_lost" in codes(await client.seal("r"))


@pytest.mark.parametrize("code", ["rollout_sealed", "wrong_attempt"])
async def test_a_closed_rollout_generates_nothing_and_is_not_retried(front, engine, client, code):
    await (client.seal("r") if code == "rollout_sealed" else client.open("r", attempt=1))
    async with agent_at(client.base_url(front, "r"), max_retries=2) as agent:
        with pytest.raises(openai.BadRequestError) as refusal:
            await complete(agent, True)
    assert refusal.value.code == code
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    assert engine.requests == []


async def test_bad_requests_are_refused_before_anything_is_recorded(front, rollout_url, engine, client):
    chat = f"{rollout_url}/v1/chat/completions"
    zipped = {"content-encoding": "gzip"}
    for url, options, status, words in [
        (f"{rollout_url}/cohere/v2/chat/", {"body": CHAT}, 501, "call /v1/chat/completions"),
        (f"{rollout_url}/v1/completions", {"body": {"echo": True}}, 400, "remove echo"),
        (f"{rollout_url}/attempts/-1/v1/chat/completions", {"body": CHAT}, 400, "attempt is '-1'"),
        (f"{front}/rollouts/a%20b/v1/chat/completions", {"body": CHAT}, 400, "rollout id is 'a b'"),
        (f"{front}/runs//rollouts/r/v1/chat/completions", {"body": CHAT}, 400, "run is ''"),
        (chat, {"content": b"{"}, 400, "send one JSON object"),
        (chat, {"body": [CHAT]}, 400, "send one JSON object"),
        (chat, {"body": CHAT | {"top_logprobs": "many"}}, 400, "top_logprobs is 'many'"),
        (chat, {"body": CHAT, "headers": {"x-side-call": "maybe"}}, 400, "send true or false"),
        (chat, {"body": CHAT, "headers": {"content-encoding": "br"}}, 415, "send gzip or none"),
        (chat, {"content": gzip.compress(b"{}")[:-4], "headers": zipped}, 400, "whole gzip"),
        (chat, {"content": gzip.compress(bytes(65 * 2**20), 1), "headers": zipped}, 413, "max_request_mb"),
    ]:
        response = await post(url, **options)
        assert (response.status_code, response.headers["x-should-retry"]) == (status, "false"), url
        assert words in response.json()["error"]["message"]
    assert engine.requests == []
    assert codes(await client.seal("r")) == ["no_calls"]


async def test_the_engines_key_guards_a_rollouts_url_and_the_service(server, engine, client):
    async with with_middleware(engine, server) as url, agent_at(client.base_url(url, "r"), api_key="wrong") as agent:
        with pytest.raises(openai.AuthenticationError):
            await complete(agent, False)
    assert (await client.seal("r")).calls == []


async def test_a_wrong_service_token_generates_nothing(start_server, tmp_path, engine):
    token = "a-token-that-is-long-enough"
    service = start_server(tmp_path, env={"ROLLSTITCH_PUSH_TOKEN": token})
    for given, status, generated in (("wrong", 502, 0), (token, 200, 1)):
        async with with_middleware(engine, service, token=given) as url:
            assert (await post(f"{url}/rollouts/r/v1/chat/completions", CHAT)).status_code == status
        assert len(engine.requests) == generated


async def test_a_stream_is_live_but_no_choice_finishes_before_it_is_durable(start_server, tmp_path, engine):
    service, (_, choices) = start_server(tmp_path), recorded("chat-n2-stream")
    engine.recording, engine.pause_at = "chat-n2", 4
    async with with_middleware(engine, service) as url, agent_at(f"{url}/rollouts/r/v1") as agent:
        chunks = await agent.chat.completions.create(**CHAT, n=2, stream=True, extra_body={"return_token_ids": True})
        live = [await anext(chunks) for _ in range(4)]
        service.process.send_signal(signal.SIGSTOP)
        engine.resume.set()
        # All but each choice's last token, after a chunk with each one's role.
        live += [await anext(chunks) for _ in range(sum(len(ids) for ids, _ in choices) - 4)]
        assert not any(chunk.choices[0].finish_reason for chunk in live)
        ending = asyncio.ensure_future(anext(chunks))
        assert not (await asyncio.wait([ending], timeout=0.5))[0]
        service.process.send_signal(signal.SIGCONT)
        assert (await ending).choices[0].finish_reason
        service.restart()
        await chunks.close()
    public = (await post(f"{service.url}/v1/rollouts/r/seal", {"mode": "forest", "format": "samples"})).json()
    assert public["metrics"]["generated_tokens_captured"] == sum(len(ids) for ids, _ in choices)


@pytest.mark.parametrize("is_back_in_time", [True, False])
async def test_a_service_killed_in_mid_rollout_leaves_it_whole_or_masked(
    start_server, tmp_path, engine, stream, is_back_in_time
):
    service, listener = start_server(tmp_path), listen()
    flags = ("--upstream", url_of(listener), "--retry-seconds", "60" if is_back_in_time else "0")
    second_turn = [*CHAT["messages"], {"role": "assistant", "content": "2 + 3 = 5"}, *CHAT["messages"]]
    with listener, ProxyProcess(service, *flags) as proxy:
        async with serving(engine, listener), agent_at(f"{proxy.url}/rollouts/r/v1") as agent:
            await complete(agent, stream)
            engine.pause_at = 3
            call = asyncio.create_task(complete(agent, stream, messages=second_turn))
            await engine.paused.wait()
            service.kill()
            engine.resume.set()
            if not is_back_in_time:
                await call
                with pytest.raises(openai.InternalServerError) as refusal:
                    await complete(agent, stream)
                assert (refusal.value.status_code, len(engine.requests)) == (503, 2)
            await asyncio.to_thread(service.restart)
            assert (await call).choices[0].message.content == "2 + 3 = 5"

    async with AsyncClient(service.url) as client:
        trajectory = await client.seal("r")
    assert codes(trajectory) == ([] if is_back_in_time else ["call_missing"])
    assert trained_tokens(trajectory) == recorded("chat-eos")[1][0][0] * 2 * is_back_in_time


@pytest.mark.parametrize("when", ["before the call", "in mid-call"])
async def test_a_frozen_service_holds_an_agent_for_retry_seconds_not_for_the_clients_timeout(
    start_server, tmp_path, engine, when
):
    service = start_server(tmp_path)
    async with (
        serving(engine) as upstream,
        proxy_of(service, upstream, retry_seconds=2) as url,
        agent_at(f"{url}/rollouts/r/v1") as agent,  # it gives up long before the client's timeout
    ):
        await complete(agent, False)
        try:
            if when == "before the call":
                service.process.send_signal(signal.SIGSTOP)
                with pytest.raises(openai.InternalServerError) as refusal:
                    await complete(agent, False)
                assert (refusal.value.status_code, len(engine.requests)) == (503, 1)
            else:
                engine.pause_at = 3
                call = asyncio.create_task(complete(agent, True))
                await engine.paused.wait()
                service.process.send_signal(signal.SIGSTOP)
                engine.resume.set()
                assert (await call).choices[0].finish_reason == "stop"
        finally:
            service.process.send_signal(signal.SIGCONT)
