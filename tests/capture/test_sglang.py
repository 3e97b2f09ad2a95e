"""These replies are written after SGLang's source, not recorded."""

import json

import pytest
from starlette.responses import JSONResponse, Response

from tests.capture.support import CHAT, agent_at, complete, parsed, post, with_middleware
from tests.engines.test_sglang import EXPERTS, IDS, LOGPROBS, PROMPT, TEXT, chunk, encoded
from tests.support import trained_tokens

FRAME = {"id": "rid", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
ENTRIES = [{"token": t, "logprob": p, "bytes": [], "top_logprobs": []} for t, p in zip(TEXT, LOGPROBS, strict=True)]


def event_stream(events):
    return Response("".join(f"data: {json.dumps(e)}\n\n" for e in events), media_type="text/event-stream")


@pytest.fixture
def sglang(server, engine, run):
    return lambda **settings: with_middleware(engine, server, engine="sglang", run=run, **settings)


async def test_a_chat_stream_stays_live_and_loses_the_added_chunks(sglang, engine, client):
    words = [{"index": 0, "delta": {"content": e["token"]}, "logprobs": {"content": [e]}} for e in ENTRIES]
    choices = [*words, {"index": 0, "delta": {}, "finish_reason": "stop", "logprobs": None}]
    late = [{"sglext": {"input_ids": PROMPT, "output_ids": [IDS]}}, {"usage": USAGE}]
    engine.response = event_stream([{"choices": [c]} for c in choices] + [{"choices": []} | each for each in late])
    async with sglang() as url:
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
