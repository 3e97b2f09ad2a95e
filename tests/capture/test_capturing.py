"""From an unchanged agent and an unchanged engine to a trajectory."""

import asyncio
import gzip
import json
import random
import re
import time
from itertools import pairwise

import pytest
from starlette.responses import StreamingResponse

from rollstitch import Client, Invalid
from rollstitch.capture.middleware import CaptureMiddleware
from tests.capture.fake_vllm import recorded, routes_for
from tests.capture.support import CHAT, agent_at, complete, dispositions, parsed, post, serving, with_middleware
from tests.engines.recordings import VLLM
from tests.support import codes, trained_tokens

IDS = {"return_tokens_as_token_ids": True}


async def test_a_chat_seals_to_the_tokens_that_the_engine_reported(agent, client, stream):
    messages, started = list(CHAT["messages"]), time.time()
    for _ in range(3):
        reply = await complete(agent, stream, messages=messages)
        assert reply.choices[0].message.content == "2 + 3 = 5"
        messages += [{"role": "assistant", "content": "2 + 3 = 5"}, {"role": "user", "content": "Again."}]

    (sample,) = (await client.seal("r", require=["top_logprobs"])).samples
    prompt, [(ids, logprobs)] = recorded("chat-eos" + "-stream" * stream)
    assert sample.token_ids.tolist() == [*prompt, *ids, 198, *ids, 198, *ids]
    assert sample.logprobs[sample.loss_mask].tolist() == logprobs * 3
    assert set(sample.top_logprobs.counts[sample.loss_mask]) == {5}
    capture = (await client.captures("r")).records[-1]
    assert started < capture.created_at < time.time()
    assert capture.logprobs_mode == "raw"
    assert capture.source.rpartition(":")[2].isdecimal()


async def test_a_tool_call_reaches_the_agent_and_the_trajectory(agent, engine, client, stream):
    engine.recording = "chat-tool-call"
    (call,) = (await complete(agent, stream)).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2, "b": 3})
    trajectory = await client.seal("r")
    assert trained_tokens(trajectory) == recorded("chat-tool-call")[1][0][0]
    assert trajectory.response["output"][-1]["call_id"] == call.id


async def test_each_choice_is_a_call_of_its_own(rollout_url, engine, client, stream):
    engine.recording = "chat-n2"
    response = await post(f"{rollout_url}/v1/chat/completions", CHAT | {"n": 2, "stream": stream})
    call_id = response.headers["x-model-call-id"]
    captures = {r.model_call_id: r for r in (await client.captures("r")).records if not hasattr(r, "kind")}
    _, choices = recorded("chat-n2" + "-stream" * stream)
    assert [captures[id_].generation_token_ids.tolist() for id_ in (call_id, f"{call_id}.1")] == [c[0] for c in choices]


REQUESTS = {
    "chat-eos": (
        "/v1/chat/completions",
        [
            (CHAT, True),
            (CHAT | {"logprobs": True}, True),
            (CHAT | {"logprobs": True, "top_logprobs": 2}, False),
            (CHAT | {"logprobs": True, "top_logprobs": 2} | IDS, True),
            (CHAT | {"return_token_ids": True}, True),
            (CHAT | {"stream_options": {"include_usage": True}}, True),
        ],
    ),
    "chat-tool-call": ("/v1/chat/completions", [(CHAT, True), (CHAT | {"return_token_ids": True}, True)]),
    "completions-ids": (
        "/v1/completions",
        [
            ({"prompt": "a"}, True),
            ({"prompt": "a", "logprobs": 2}, False),
            ({"prompt": "a", "logprobs": 1, "return_token_ids": True} | IDS, True),
        ],
    ),
    "generate": (
        "/inference/v1/generate",
        [
            ({"token_ids": [1], "sampling_params": {}}, True),
            ({"token_ids": [1], "sampling_params": {"logprobs": 2}, "return_token_ids": True}, True),
        ],
    ),
}


@pytest.mark.parametrize("name", REQUESTS)
async def test_the_agent_gets_what_the_engine_alone_would_give_it(front, run, engine, client, stream, name):
    engine.recording, (route, requests) = name, REQUESTS[name]
    for number, (request, has_heads) in enumerate(requests):
        request = request | {"stream": stream}
        alone = await post(front + route, request)
        assert engine.requests[-1].asked == request
        assert "x-model-call-id" not in alone.headers
        captured = await post(f"{front}/runs/{run}/rollouts/r{number}{route}", request)
        assert parsed(captured) == parsed(alone)

        trajectory = await client.seal(f"r{number}")
        assert trained_tokens(trajectory) == recorded(name)[1][0][0]
        assert (trajectory.samples[0].top_logprobs is not None) == has_heads


async def test_hidden_reasoning_is_captured_and_stays_hidden(agent, engine, client, stream):
    def with_reasoning(events):
        choice = events[stream]["choices"][0]
        choice["delta" if stream else "message"]["reasoning"] = "secret"
        return events

    engine.edit = with_reasoning
    reply = await complete(agent, stream, extra_body={"include_reasoning": False})
    assert "secret" not in reply.model_dump_json()
    assert engine.requests[0].asked["include_reasoning"] is True
    assert (await client.seal("r")).response["output"][0]["type"] == "reasoning"


@pytest.mark.parametrize(("name", "n"), [("chat-eos", 1), ("chat-tool-call", 1), ("chat-n2", 2)])
async def test_a_reply_asked_for_whole_streams_to_the_same_completion(server, engine, client, name, n):
    engine.recording = name
    async with with_middleware(engine, server, live_streams=False) as url, agent_at(client.base_url(url, "r")) as agent:
        whole = await complete(agent, False, n=n, logprobs=True)
        streamed = await complete(agent, True, n=n, logprobs=True, stream_options={"include_usage": True})
    assert not engine.requests[1].asked["stream"]
    assert "stream_options" not in engine.requests[1].asked

    def gist(reply):
        calls = [call for choice in reply.choices for call in choice.message.tool_calls or ()]
        choices = [(c.message.role, c.message.content, c.finish_reason, c.logprobs) for c in reply.choices]
        return reply.id, reply.usage, choices, [(c.id, c.function.name, c.function.arguments) for c in calls]

    assert gist(streamed) == gist(whole)


@pytest.mark.parametrize("name", ["chat-eos", "completions-ids"])
async def test_routes_are_captured_from_a_streaming_agent_that_never_sees_them(server, engine, client, name):
    engine.recording, engine.has_routes = name, True
    route, [(request, _), *_] = REQUESTS[name]
    async with with_middleware(engine, server, routes=True, run=client.connection.run) as url:
        *chunks, done = parsed(await post(f"{url}/rollouts/r{route}", request | {"stream": True}))
    assert done == "[DONE]"
    assert not any(chunk["choices"][0].get("routed_experts") or chunk.get("usage") for chunk in chunks)
    (sample,) = (await client.seal("r")).samples
    assert sample.routed_experts.tolist() == routes_for(len(sample.token_ids)).tolist()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
async def test_a_stream_may_be_cut_anywhere(server, engine, client, line_end):
    recording, rng = VLLM["chat-multibyte-stream"], random.Random(0)
    data = recording.response.replace("\n", line_end).encode()
    async with with_middleware(engine, server) as url:
        for number in range(8):
            line_starts = [match.end() for match in re.finditer(b"\n", data)]
            cuts = sorted({0, *rng.sample(range(len(data)), 5), *rng.sample(line_starts, 2 * number), len(data)})
            pieces = [data[start:end] for start, end in pairwise(cuts)]
            engine.response = StreamingResponse(iter(pieces), media_type="text/event-stream")
            response = await post(f"{client.base_url(url, str(number))}/chat/completions", recording.request)
            assert parsed(response) == [*recording.events, "[DONE]"]
            assert trained_tokens(await client.seal(str(number))) == recorded("chat-multibyte-stream")[1][0][0]


async def test_a_side_call_is_set_aside(agent, client):
    await complete(agent, False)
    await complete(agent, False, extra_headers={"X-Side-Call": "true"})
    assert dispositions(await client.seal("r")) == ["side_call", "trained"]


async def test_a_gzip_request_and_a_trailing_slash_are_captured(rollout_url, engine, client):
    body, headers = gzip.compress(json.dumps(CHAT).encode()), {"content-encoding": "gzip", "accept-encoding": "gzip"}
    parsed(await post(f"{rollout_url}/v1/chat/completions/", headers=headers, content=body))
    assert not headers.keys() & engine.requests[0].headers.keys()
    assert dispositions(await client.seal("r")) == ["trained"]


async def test_variables_configure_the_middleware(server, engine, client, run, monkeypatch):
    for name, value in {"URL": server.url, "RUN": run, "SOURCE": "node-3", "LOGPROBS_MODE": "processed"}.items():
        monkeypatch.setenv(f"ROLLSTITCH_{name}", value)
    engine.sampler.status = 400
    async with serving(CaptureMiddleware(engine)) as url:
        parsed(await post(f"{url}/rollouts/r/attempts/2/v1/chat/completions", CHAT))
    capture = (await client.captures("r")).records[-1]
    assert (capture.source, capture.logprobs_mode, capture.attempt) == ("node-3", "processed", 2)
    assert capture.top_logprobs is None


async def test_more_runs_than_clients_are_all_captured(server, engine, http, run):
    middleware = CaptureMiddleware(engine, url=server.url, max_runs=2)
    runs = [f"{run}-{number}" for number in range(6)]
    async with serving(middleware) as url:
        await asyncio.gather(*(post(f"{url}/runs/{each}/rollouts/r/v1/chat/completions", CHAT) for each in runs))
        assert len(middleware._clients._by_run) == 2
    for each in runs:
        assert (await http.post("/v1/rollouts/r/seal", params={"run": each})).json()["mask_reasons"] == []


async def test_other_requests_pass_without_the_prefix_and_record_nothing(rollout_url, client):
    assert parsed(await post(f"{rollout_url}/v1/models", method="GET"))["path"] == "/v1/models"
    assert codes(await client.seal("r")) == ["no_calls"]


def test_the_client_builds_the_base_url():
    with Client(run="exp") as client:
        assert client.base_url("http://engine:1/", "r") == "http://engine:1/runs/exp/rollouts/r/v1"
        assert client.base_url("http://engine:1/v1", "r", 2) == "http://engine:1/runs/exp/rollouts/r/attempts/2/v1"
        with pytest.raises(Invalid, match="rollout_id is 'a/b'"):
            client.base_url("http://engine:1", "a/b")
