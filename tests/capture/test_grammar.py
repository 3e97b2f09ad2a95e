"""Logprobs that a grammar may have renormalised are not called raw."""

import pytest

from tests.capture.support import CHAT, parsed, post, with_middleware

TOOL = {"type": "function", "function": {"name": "add"}}
STRICT_TOOL = {"type": "function", "function": {"name": "add", "strict": True}}
JSON_ONLY = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("recording", "fields", "setting", "label"),
    [
        ("chat-eos", {"response_format": {"type": "text"}}, "raw", "raw"),
        ("chat-eos", {"tools": [TOOL]}, "raw", "raw"),
        ("chat-eos", {"tools": [STRICT_TOOL], "tool_choice": "none"}, "raw", "raw"),
        ("chat-eos", JSON_ONLY, "raw", "constrained"),
        ("chat-eos", JSON_ONLY, "processed", "processed"),
        ("chat-eos", {"structured_outputs": {"regex": ".*"}}, "raw", "constrained"),
        ("chat-eos", {"tools": [STRICT_TOOL]}, "raw", "constrained"),
        ("chat-eos", {"tools": [TOOL], "tool_choice": "required"}, "raw", "constrained"),
        ("chat-eos", {"tools": [TOOL], "tool_choice": TOOL}, "raw", "constrained"),
        ("chat-eos", {"tools": [TOOL], "parallel_tool_calls": False}, "raw", "constrained"),
        ("chat-tool-call", {"tools": [TOOL]}, "raw", "constrained"),
    ],
)
async def test_raw_is_stated_only_without_a_grammar(server, engine, client, run, recording, fields, setting, label):
    engine.recording = recording
    async with with_middleware(engine, server, run=run, logprobs_mode=setting) as url:
        parsed(await post(f"{url}/rollouts/r/v1/chat/completions", CHAT | fields))
    (sample,) = (await client.seal("r")).samples
    assert sample.turns[0].logprobs_mode == label
