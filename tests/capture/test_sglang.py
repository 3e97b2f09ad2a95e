"""These replies are written after SGLang's source, not recorded."""

import json

import pytest
from starlette.responses import JSONResponse, Response

from tests.capture.support import CHAT, agent_at, captured, complete, parsed, post, with_middleware
from tests.engines.test_sglang import EXPERTS, IDS, LOGPROBS, PROMPT, TEXT, chunk, encoded
from tests.support import codes, trained_tokens

FRAME = {"id": "rid", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
ENTRIES = [{"token": t, "logprob": p, "bytes": [], "top_logprobs": []} for t, p in zip(TEXT, LOGPROBS, strict=True)]


def event_stream(events):
    return Response("".join(f"data: {json.dumps(e)}\n\n" for e in events), media_type="text/event-stream")


@pytest.fixture
def sglang(server, engine, run):
    engine.sampler.mode = "processed_logprobs"
    return lambda **settings: with_middleware(engine, server, engine="sglang", run=run, **settings)


def whole_chat(**message):
    choice = {"index": 0, "message": {"role": "assistant", "content": TEXT} | message, "finish_reason": "stop"}
    choice |= {"prompt_token_ids": PROMPT, "response_token_ids": IDS, "meta_info": chunk()["meta_info"]}
    return JSONResponse(FRAME | {"object": "chat.completion", "choices": [choice], "usage": USAGE})


async def test_by_default_a_streamed_chat_is_asked_for_whole(sglang, engine, client):
    engine.response = whole_chat()
    async with sglang() as url, agent_at(f"{url}/rollouts/r/v1") as agent:
        assert (await complete(agent, True)).choices[0].message.content == TEXT
    assert engine.requests[0].asked.items() >= {"stream": False, "temperature": 1, "top_k": -1}.items()
    assert trained_tokens(await client.seal("r")) == IDS


async def test_a_live_chat_that_fails_before_its_ids_come_masks(sglang, engine, client):
    words = {"index": 0, "delta": {"content": "a"}, "logprobs": {"content": ENTRIES[:1]}}
    engine.response = event_stream([{"choices": [words]}, {"error": {"message": "out of memory"}}])
    async with sglang(live_streams=True) as url:
        await post(f"{url}/rollouts/r/v1/chat/completions", CHAT | {"stream": True})
    assert "call_lost" in codes(await client.seal("r"))


@pytest.mark.parametrize(("parser", "shaped_by"), [("qwen", None), ("glm47", ["grammar"])])
async def test_an_optional_tool_call_has_a_grammar_if_the_parser_adds_one(sglang, engine, client, parser, shaped_by):
    tool = {"type": "function", "function": {"name": "add"}}
    engine.sampler.info, engine.response = {"tool_call_parser": parser}, whole_chat(tool_calls=[tool | {"id": "a"}])
    async with sglang() as url:
        capture = await captured(client, url, CHAT | {"tools": [tool], "parallel_tool_calls": False})
    assert capture.sampling.get("shaped_by") == shaped_by


async def test_generate_has_the_servers_preferred_parameters_and_its_mode(sglang, engine, client):
    preferred = {"temperature": 0.7, "top_k": 20, "min_new_tokens": 2}
    engine.sampler.info = {"preferred_sampling_params": preferred, "enable_strict_thinking": True}
    engine.sampler.mode, engine.response = "raw_logprobs", JSONResponse(chunk())
    async with sglang() as url:
        capture = await captured(client, url, {"input_ids": PROMPT, "sampling_params": {"top_k": 5}}, "/generate")
    assert (capture.temperature, capture.sampling["top_k"], capture.logprobs_mode) == (0.7, 5, "raw")
    assert capture.sampling["shaped_by"] == ["strict_thinking", "min_new_tokens"]


async def test_a_chat_stream_can_stay_live_and_loses_the_added_chunks(sglang, engine, client):
    words = [{"index": 0, "delta": {"content": e["token"]}, "logprobs": {"content": [e]}} for e in ENTRIES]
    choices = [*words, {"index": 0, "delta": {}, "finish_reason": "stop", "logprobs": None}]
    late = [{"sglext": {"input_ids": PROMPT, "output_ids": [IDS]}}, {"usage": USAGE}]
    engine.response = event_stream([{"choices": [c]} for c in choices] + [{"choices": []} | each for each in late])
    async with sglang(live_streams=True) as url:
        chunks = parsed(await post(f"{url}/rollouts/r/v1/chat/completions", CHAT | {"stream": True}))
    flags = ("stream", "logprobs", "return_input_ids_in_sglext", "return_output_ids_in_sglext")
    assert all(engine.requests[0].asked[flag] for flag in flags)
    assert chunks == [{"choices": [choice | {"logprobs": None}]} for choice in choices]
    assert trained_tokens(await client.seal("r")) == IDS


async def test_heads_and_routes_are_asked_for_unstreamed(sglang, engine, client):
    choice = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
    choice |= {"prompt_token_ids": PROMPT, "response_token_ids": IDS, "logprobs": {"content": ENTRIES}}
    choice["meta_info"] = chunk(routed_experts=encoded(EXPERTS))["meta_info"]
    engine.response = JSONResponse(FRAME | {"object": "chat.completion", "choices": [choice], "usage": USAGE})
    async with sglang(heads=2, routes=True, route_shape="3x2") as url, agent_at(f"{url}/rollouts/r/v1") as agent:
        (got,) = (await complete(agent, True)).choices
    asked = engine.requests[0].asked
    assert (asked["stream"], asked["top_logprobs"], asked["return_meta_info"]) == (False, 2, True)
    assert (got.message.content, got.finish_reason, got.logprobs, got.model_extra) == (TEXT, "stop", None, {})
    (sample,) = (await client.seal("r", require=["top_logprobs"])).samples
    assert sample.routed_experts.tolist() == EXPERTS.tolist()
    assert sample.turns[0].logprobs_mode == "processed"


async def test_generate_is_captured_when_it_is_put(sglang, engine, client):
    engine.response = JSONResponse(chunk() | {"prompt_token_ids": PROMPT})
    async with sglang() as url:
        parsed(await post(f"{url}/rollouts/r/generate", {"text": "hi"}, method="PUT"))
    assert trained_tokens(await client.seal("r")) == IDS


async def test_generate_gives_only_the_logprobs_that_were_asked_for(sglang, engine, client):
    engine.response = event_stream([chunk(0, 2, None) | {"prompt_token_ids": PROMPT}, chunk()])
    request = {"text": "hi", "stream": True}
    async with sglang(heads=2) as url:
        bare = parsed(await post(f"{url}/rollouts/r/generate", request))
        asking = parsed(
            await post(f"{url}/rollouts/s/generate", request | {"return_logprob": True, "top_logprobs_num": 1})
        )
        assert (await post(f"{url}/rollouts/r/v1/completions", request)).status_code == 501
    assert [event["text"] for event in bare] == ["ab", "abcd"]
    assert "logprobs" not in json.dumps(bare)
    assert "prompt_token_ids" not in bare[0]
    meta = asking[1]["meta_info"]
    assert meta["output_top_logprobs"] == [[triple] for triple in meta["output_token_logprobs"]]
    assert trained_tokens(await client.seal("r", require=["top_logprobs"])) == IDS


async def test_the_runs_sampling_is_put_on_each_prompt_of_a_batch_in_sglangs_words(sglang, engine, client):
    await client.configure(sampling={"temperature": 0.5, "top_k": 0, "max_tokens": 40})
    engine.response = JSONResponse([chunk(), chunk()])
    parameters = [{"temperature": 2, "max_new_tokens": 99}, {"max_new_tokens": 7}]
    async with sglang() as url:
        await post(f"{url}/rollouts/r/generate", {"input_ids": [PROMPT, PROMPT], "sampling_params": parameters})
    sent = engine.requests[0].asked["sampling_params"]
    assert [(p["temperature"], p["top_k"], p["max_new_tokens"]) for p in sent] == [(0.5, -1, 40), (0.5, -1, 7)]


@pytest.mark.parametrize(("pool", "limit"), [(None, 1000), (500, None)])
async def test_a_limit_gives_way_to_a_pool_that_is_smaller_than_the_context(sglang, engine, client, pool, limit):
    await client.configure(model="m")
    engine.sampler.info, engine.response = {"max_req_input_len": pool}, whole_chat()
    async with sglang() as url:
        await captured(client, url, CHAT | {"max_tokens": 1000})
    assert engine.requests[0].asked.get("max_tokens") == limit
