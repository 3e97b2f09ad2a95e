"""An echo of a reply has the reply's fingerprint, and nothing else does."""

import pytest

from rollstitch.capture.continuation.fingerprint import after_reply, fingerprints, reasoning_digest, words_of
from tests.capture.continuation.chat import user


def calling(arguments, call_id="1", name="f"):
    return {"tool_calls": [{"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}]}


TOOL = {"name": "f", "description": "d"}
REQUEST = {"model": "m", "tools": [TOOL], "messages": [user("Hi.")]}
REPLY = {"role": "assistant", "content": "", "reasoning": "Hm."} | calling('{"a": 1.0, "b": "é"}')


def is_echo(echo=None, **changes):
    words = words_of(REPLY)
    given = after_reply(fingerprints(REQUEST, lambda *_: False)[-1], words)
    request = REQUEST | changes
    request["messages"] = [*request["messages"], REPLY | (echo or {})]
    return fingerprints(request, lambda *said: said == (given, reasoning_digest(words)))[-1] == given


@pytest.mark.parametrize(
    "echo",
    [
        {"content": None},
        {"content": [{"type": "text", "text": ""}]},
        {"reasoning": None},
        {"reasoning": None, "reasoning_content": "Hm."},
        {"refusal": None, "annotations": []},
        calling('{"b":"\\u00e9","a":1}'),
    ],
)
def test_a_faithful_echo_matches(echo):
    assert is_echo(echo, temperature=2, stream=True)


@pytest.mark.parametrize(
    "echo",
    [
        {"content": " "},
        {"reasoning": "Aha."},
        {"name": "Critic"},
        {"tool_calls": []},
        calling('{"a": 2, "b": "é"}'),
        calling('{"a": true, "b": "é"}'),
        calling('{"a": 1.0, "b": "é"}', call_id="2"),
        calling('{"a": 1.0, "b": "é"}', name="g"),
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
