"""A call is marked as sampled under a grammar if one applied, or if the engine cannot rule it out."""

import pytest

from tests.capture.support import CHAT, captured, with_middleware

TOOL = {"type": "function", "function": {"name": "add"}}
STRICT_TOOL = {"type": "function", "function": {"name": "add", "strict": True}}
JSON_ONLY = {"response_format": {"type": "json_object"}}


async def capture_of(server, engine, client, fields):
    async with with_middleware(engine, server) as url:
        return await captured(client, url, CHAT | fields)


@pytest.mark.parametrize("renders", [True, False])
@pytest.mark.parametrize(
    ("fields", "has_grammar"),
    [
        ({"response_format": {"type": "text"}}, False),
        ({"tools": [TOOL]}, False),
        ({"tools": [STRICT_TOOL], "tool_choice": "none"}, False),
        (JSON_ONLY, True),
        ({"structured_outputs": {"regex": ".*"}}, True),
        ({"tools": [STRICT_TOOL]}, True),
        ({"tools": [TOOL], "tool_choice": "required"}, True),
        ({"tools": [TOOL], "tool_choice": TOOL}, True),
        ({"tools": [TOOL], "parallel_tool_calls": "false"}, True),
    ],
)
async def test_a_request_asks_for_a_grammar_or_does_not(server, engine, client, renders, fields, has_grammar):
    engine.sampler.renders = renders
    capture = await capture_of(server, engine, client, fields)
    expected = ("constrained", ["grammar"]) if has_grammar else ("raw", None)
    assert (capture.logprobs_mode, capture.sampling.get("shaped_by")) == expected


async def test_processed_logprobs_do_not_hide_a_grammar(server, engine, client):
    engine.sampler.mode = "processed_logprobs"
    capture = await capture_of(server, engine, client, JSON_ONLY)
    assert (capture.logprobs_mode, capture.sampling["shaped_by"]) == ("processed", ["grammar"])


@pytest.mark.parametrize("renders", [True, False])
@pytest.mark.parametrize("is_constrained", [True, False])
async def test_an_optional_tool_call_has_a_grammar_only_if_the_server_adds_one(
    server, engine, client, renders, is_constrained
):
    engine.recording = "chat-tool-call"
    engine.sampler.renders, engine.sampler.constrains_tools = renders, is_constrained
    capture = await capture_of(server, engine, client, {"tools": [TOOL]})
    assert ("shaped_by" in capture.sampling) == is_constrained


@pytest.mark.parametrize(("recording", "is_marked"), [("chat-tool-call", True), ("chat-eos", False)])
async def test_where_the_engine_cannot_tell_a_tool_call_is_marked(server, engine, client, recording, is_marked):
    engine.recording, engine.sampler.renders, engine.sampler.reasons_first = recording, False, True
    capture = await capture_of(server, engine, client, {"tools": [TOOL]})
    assert ("shaped_by" in capture.sampling) == is_marked
