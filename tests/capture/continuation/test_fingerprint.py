"""An echo of a reply matches the reply's call, and nothing else does."""

import pytest

from rollstitch.capture.continuation.fingerprint import (
    after_reply,
    calls_digest,
    fingerprints,
    reasoning_digest,
    words_of,
)
from rollstitch.capture.continuation.index import Index, Note
from tests.capture.continuation.chat import user

UNIQUE = "chatcmpl-tool-8f3a91c2"


def calling(arguments, call_id=UNIQUE, name="f"):
    return {"tool_calls": [{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}]}


TOOL = {"name": "f", "description": "d"}
REQUEST = {"model": "m", "tools": [TOOL], "messages": [user("Hi.")]}
REPLY = {"role": "assistant", "content": "", "reasoning": "Hm."} | calling('{"a": 1.0, "b": "é"}')


def is_echo(echo=None, sampled=None, **changes):
    """Whether the chat then has the fingerprint that it has with the very reply."""
    reply, index = REPLY | (sampled or {}), Index()
    words = words_of(reply)
    note = Note(sequence="s", reasoning=reasoning_digest(words), calls=calls_digest(words), steering="", is_cut=False)
    index.notes[after_reply(fingerprints(REQUEST, index.what_was_written)[-1], words)] = {"c": note}

    def fingerprint(request, last):
        return fingerprints(request | {"messages": [*request["messages"], last]}, index.what_was_written)[-1]

    return fingerprint(REQUEST | changes, reply | (echo or {})) == fingerprint(REQUEST, reply)


@pytest.mark.parametrize(
    "echo",
    [
        {"content": None},
        {"content": [{"type": "text", "text": ""}]},
        {"reasoning": None},
        {"reasoning": None, "reasoning_content": "Hm."},
        {"refusal": None, "annotations": []},
        {"content": "\n\n"},
        calling('{"b":"\\u00e9","a":1}'),
        calling('{"a": 2}'),
        calling("{}", name="invalid"),
    ],
)
def test_a_faithful_echo_matches(echo):
    assert is_echo(echo, temperature=2, stream=True)


@pytest.mark.parametrize(
    "echo",
    [
        {"content": "."},
        {"reasoning": "Aha."},
        {"name": "Critic"},
        {"tool_calls": []},
        calling('{"a": 1.0, "b": "é"}', call_id="2"),
    ],
)
def test_an_edited_reply_does_not(echo):
    assert not is_echo(echo)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "n"},
        {"tools": []},
        {"tools": [dict(reversed(TOOL.items()))]},
        {"chat_template": "t"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low"},
        {"messages": [user([{"type": "text", "text": "Hi."}, {"type": "image_url", "image_url": {"url": "data:,"}}])]},
    ],
)
def test_nor_does_a_chat_that_renders_otherwise(changes):
    assert not is_echo(**changes)


@pytest.mark.parametrize("call_id", ["0", "call_0", "call7", "functions.f:12"])
def test_a_numbered_id_needs_the_same_name(call_id):
    sampled = calling('{"a": 1}', call_id)
    assert is_echo(calling('{"a": 2}', call_id), sampled)
    assert not is_echo(calling('{"a": 1}', call_id, "g"), sampled)


@pytest.mark.parametrize("ids", [[None, None], ["", "a"], [UNIQUE, UNIQUE]])
def test_calls_without_ids_of_their_own_need_arguments_of_the_same_value(ids):
    def both(*arguments):
        return {"tool_calls": [calling(*pair)["tool_calls"][0] for pair in zip(arguments, ids, strict=True)]}

    sampled = both('{"a": 1.0, "b": 2}', "{}")
    assert is_echo(both('{"b":2,"a":1}', ""), sampled)
    assert not is_echo(both('{"a": true, "b": 2}', "{}"), sampled)
    assert not is_echo(both("{}", '{"a": 1.0, "b": 2}'), sampled)


@pytest.mark.parametrize(
    "changes",
    [
        {"messages": [user([{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral"}}])]},
        {"tools": [TOOL, {"type": "function", "function": {"name": "g", "defer_loading": True}}]},
    ],
)
def test_a_cache_mark_or_a_deferred_tool_is_no_change(changes):
    assert is_echo(**changes)
