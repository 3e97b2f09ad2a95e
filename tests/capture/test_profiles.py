"""A capture says how its call was sampled, whatever the request left to the engine."""

import asyncio

import pytest
from starlette.responses import Response

from rollstitch.capture import upstream
from rollstitch.capture.address import Address
from rollstitch.capture.proxy import upstream_of
from tests.capture.fake_vllm import FakeVllm, recorded
from tests.capture.support import CHAT, captured, dispositions, post, proxy_of, serving, with_middleware
from tests.support import codes

PLAIN = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
DEFAULTS = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}


def generations(engine):
    return sum(path == "/v1/chat/completions" for path, _ in engine.sampler.asked)


@pytest.mark.parametrize(
    ("recording", "route", "request_"),
    [("chat-eos", "/v1/chat/completions", CHAT), ("completions-ids", "/v1/completions", {"prompt": "a"})],
)
async def test_the_models_defaults_are_applied_and_recorded(front, engine, client, recording, route, request_):
    engine.recording, engine.sampler.defaults = recording, DEFAULTS
    capture = await captured(client, front, request_ | {"top_k": 5, "top_p": None, "max_tokens": 9}, route)
    assert capture.temperature == 0.7
    assert capture.sampling == PLAIN | {"top_k": 5, "repetition_penalty": 1.05, "max_tokens": 9}
    assert engine.requests[0].asked.items() >= (DEFAULTS | {"top_k": 5, "top_p": 1}).items()


async def test_an_engine_that_cannot_tell_its_defaults_is_told_plain_ones(front, engine, client):
    engine.sampler.defaults, engine.sampler.renders = DEFAULTS, False
    capture = await captured(client, front, CHAT)
    assert capture.temperature == 1 and capture.sampling.items() >= PLAIN.items()
    assert engine.requests[0].asked.items() >= (PLAIN | {"temperature": 1, "top_k": -1}).items()


async def test_the_token_route_takes_no_defaults_from_the_model(front, engine, client):
    engine.recording, engine.sampler.defaults = "generate", DEFAULTS
    capture = await captured(client, front, {"token_ids": [1], "sampling_params": {}}, "/inference/v1/generate")
    assert (capture.temperature, capture.sampling, capture.logprobs_mode) == (1, PLAIN, "raw")
    assert engine.requests[0].asked["sampling_params"]["temperature"] == 1


async def test_values_that_the_engine_coerces_are_recorded_as_it_reads_them(front, engine, client):
    engine.recording = "chat-n2"
    spelled = {"temperature": "0.7", "n": "2", "max_tokens": 50.0, "stream": "false", "top_k": "3", "min_tokens": "0"}
    capture = await captured(client, front, CHAT | spelled)
    assert (capture.temperature, capture.sampling) == (0.7, PLAIN | {"top_k": 3, "max_tokens": 50})


@pytest.mark.parametrize("limit", ["request", "context", "default", "cap", None])
async def test_a_tool_call_that_ends_at_any_limit_is_truncated(front, engine, client, limit):
    engine.recording, (prompt, [(ids, _)]) = "chat-tool-call", recorded("chat-tool-call")
    engine.edit = lambda events: [events[0] | {"choices": [events[0]["choices"][0] | {"finish_reason": "tool_calls"}]}]
    sampler = engine.sampler
    sampler.context = len(prompt) + len(ids) + 100 * (limit != "context")
    sampler.defaults = {} if limit in ("request", "context") else {"max_tokens": len(ids)}
    sampler.caps_max_tokens = limit == "cap"
    asked = {"request": len(ids), "default": None}.get(limit, len(ids) + 5)
    await captured(client, front, CHAT | {"max_tokens": asked})
    assert (await client.seal("r")).ending == ("truncated" if limit else "completed")


async def test_forced_tokens_mask_the_rollout(front, client):
    await captured(client, front, CHAT | {"logit_bias": {"5": 100}})
    assert codes(await client.seal("r")) == ["forced_tokens"]


@pytest.mark.parametrize("mode", ["raw", "processed"])
async def test_the_mode_is_probed_and_the_probes_are_no_calls(front, engine, client, mode):
    engine.sampler.mode = f"{mode}_logprobs"
    assert (await captured(client, front, CHAT)).logprobs_mode == mode
    assert dispositions(await client.seal("r")) == ["trained"]


@pytest.mark.parametrize(
    ("mode", "shift", "stated", "code"),
    [
        ("raw_logits", 0, None, "engine_sends_logits"),
        ("processed_logits", 0, None, "engine_sends_logits"),
        ("raw_logits", -100, None, "engine_sends_logits"),
        ("raw_logprobs", 0, "processed", "wrong_logprobs_mode"),
        ("processed_logprobs", 0, "raw", "wrong_logprobs_mode"),
    ],
)
async def test_logits_or_a_contradicted_setting_refuse_the_call(server, engine, client, mode, shift, stated, code):
    engine.sampler.mode, engine.sampler.logits = mode, engine.sampler.logits + shift
    async with with_middleware(engine, server, logprobs_mode=stated) as url:
        response = await post(f"{client.base_url(url, 'r')}/chat/completions", CHAT)
    assert (response.status_code, response.json()["error"]["code"], engine.requests) == (502, code, [])
    assert response.headers["x-should-retry"] == "false"
    assert dispositions(await client.seal("r")) == ["cancelled"]


@pytest.mark.parametrize("stated", [None, "processed"])
async def test_an_engine_that_refuses_probes_has_the_mode_as_stated_and_is_not_asked_again(
    server, engine, client, stated
):
    engine.sampler.status = 400
    async with with_middleware(engine, server, logprobs_mode=stated) as url:
        first = await captured(client, url, CHAT)
        assert (first.logprobs_mode, first.temperature) == (stated, 1)
        engine.sampler.status = 200
        assert (await captured(client, url, CHAT)).logprobs_mode == stated


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_nothing_is_generated_until_the_defaults_are_known(front, engine, client, status):
    engine.sampler.defaults, engine.sampler.status = DEFAULTS, status
    response = await post(f"{client.base_url(front, 'r')}/chat/completions", CHAT)
    assert (response.status_code, response.headers["x-should-retry"], engine.requests) == (503, "true", [])
    engine.sampler.status = 200
    assert (await captured(client, front, CHAT)).temperature == 0.7
    assert dispositions(await client.seal("r")) == ["cancelled", "trained"]


async def test_a_model_that_is_not_loaded_is_refused_in_the_engines_words(front, engine, client):
    engine.sampler.status, engine.response = 404, Response("no such adapter", 404)
    response = await post(f"{client.base_url(front, 'r')}/chat/completions", CHAT)
    assert (response.status_code, response.text) == (404, "no such adapter")


async def test_the_last_known_defaults_outlast_a_failed_probe_and_the_mode_does_not(
    server, engine, client, monkeypatch
):
    engine.sampler.defaults = DEFAULTS
    async with serving(engine) as engine_url, proxy_of(server, engine_url) as url:
        before = await captured(client, url, CHAT)
        monkeypatch.setattr(upstream, "QUIET_SECONDS", 0)
        engine.sampler.status = 503
        after = await captured(client, url, CHAT)
    assert (after.temperature, after.sampling) == (0.7, before.sampling)
    assert (before.logprobs_mode, after.logprobs_mode) == ("raw", None)
    assert engine.requests[1].asked == engine.requests[0].asked


async def test_many_first_calls_share_one_round_of_probes_whatever_a_wrong_key_does(server, engine, client):
    engine.sampler.defaults = DEFAULTS
    async with serving(engine) as engine_url, proxy_of(server, engine_url) as url:
        wrong = [
            post(f"{client.base_url(url, 'x')}/chat/completions", CHAT, {"authorization": "Bearer x"}) for _ in range(8)
        ]
        results = await asyncio.gather(*wrong, *(captured(client, url, CHAT, rollout_id=f"r{n}") for n in range(16)))
        assert {response.status_code for response in results[:8]} == {401}
        assert {(capture.temperature, capture.logprobs_mode) for capture in results[8:]} == {(0.7, "raw")}
        assert generations(engine) == 2
        await captured(client, url, CHAT | {"model": "adapter"})
        assert [body["model"] for _, body in engine.sampler.asked if body][-3:] == ["adapter"] * 3


async def test_each_upstream_has_its_own_profile(server, client, run):
    raw, processed = FakeVllm(), FakeVllm()
    processed.sampler.mode, processed.sampler.defaults = "processed_logprobs", DEFAULTS
    async with serving(raw) as one, serving(processed) as other, proxy_of(server, one, other) as url:
        homes = {upstream_of(Address(run, f"r{n}", 0, ""), [one, other]): f"r{n}" for n in range(64)}
        captures = [await captured(client, url, CHAT, rollout_id=homes[home]) for home in (one, other)]
    assert [(each.logprobs_mode, each.temperature) for each in captures] == [("raw", 1), ("processed", 0.7)]


@pytest.mark.parametrize("sign", ["a failed call", "a silence", "age"])
async def test_an_engine_that_may_have_restarted_is_probed_again(server, engine, client, monkeypatch, sign):
    async with serving(engine) as engine_url, proxy_of(server, engine_url) as url:
        assert (await captured(client, url, CHAT)).logprobs_mode == "raw"
        engine.sampler.mode = "processed_logprobs"
        if sign == "a failed call":
            engine.response = Response(status_code=503)
            await post(f"{client.base_url(url, 'r')}/chat/completions", CHAT)
            engine.response = None
        else:
            monkeypatch.setattr(upstream, "QUIET_SECONDS" if sign == "a silence" else "REFRESH_SECONDS", 0)
        calls = 50 if sign == "age" else 1  # no call waits for that round
        for _ in range(calls):
            if (mode := (await captured(client, url, CHAT)).logprobs_mode) == "processed":
                break
        assert mode == "processed"
