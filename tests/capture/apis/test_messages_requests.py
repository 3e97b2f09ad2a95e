"""What the engine gets for a Messages request."""

import json
from functools import partial

import pytest

from rollstitch.errors import Invalid
from tests.capture.apis.agents import PARAMETERS, MessagesAgent
from tests.capture.apis.engine import translated

chat = partial(translated, MessagesAgent)
TOOLS = MessagesAgent.tools
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": blocks[0] if blocks and isinstance(blocks[0], str) else list(blocks)}


def use(id):
    return {"type": "tool_use", "id": id, "name": "run", "input": {"command": "ls"}}


def result(id, content, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content} | fields


async def messages(*turns, **fields):
    return (await chat(messages=list(turns), **fields))["messages"]


async def test_what_claude_code_changes_from_call_to_call_leaves_the_earlier_messages_alone():
    first = await messages(
        turn("user", text("Go.") | CACHED),
        turn("system", "It is Monday."),
        system=[text("x-anthropic-billing-header: 1"), text("Be brief.") | CACHED, text("Be kind.")],
    )
    second = await messages(
        turn("user", "Go."),
        turn("system", text("It is Monday.")),
        turn("assistant", use("a")),
        turn("user", result("a", [text("one")]) | CACHED),
        turn("system", "It is Tuesday."),
        system=[text("x-anthropic-billing-header: 2"), text("Be brief."), text("Be kind.")],
    )
    assert first == [turn("system", "Be brief.\n\nBe kind."), turn("user", "Go.\n\n<system>\nIt is Monday.\n</system>")]
    assert second[:2] == first
    assert second[3:] == [
        {"role": "tool", "tool_call_id": "a", "content": "one"},
        turn("user", "<system>\nIt is Tuesday.\n</system>"),
    ]


async def test_tool_results_come_first_and_their_images_follow_as_the_users():
    answers = turn(
        "user", text("Well?"), result("a", [text("A"), IMAGE]), result("b", "no", is_error=True), text("So?")
    )
    assert (await messages(turn("user", "Go."), turn("assistant", use("a"), use("b")), answers))[2:] == [
        {"role": "tool", "tool_call_id": "a", "content": "A"},
        {"role": "tool", "tool_call_id": "b", "content": "Error:\n\nno"},
        turn("user", text("Well?"), IMAGE_PART, text("So?")),
    ]


async def test_documents_and_search_results_are_text():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "words"}}
    nested = {"type": "document", "source": {"type": "content", "content": [text("inner")]}}
    found = {"type": "search_result", "title": "S", "source": "there", "content": [text("hit")]}
    assert await messages(turn("user", document, nested, found)) == [
        turn("user", "T\n\nwords\n\ninner\n\nS (there)\n\nhit")
    ]


async def test_another_providers_thinking_counts_by_its_text():
    blocks = {"type": "thinking", "thinking": "Hm.", "signature": "theirs"}, {"type": "redacted_thinking", "data": "x"}
    _, reply, _ = await messages(turn("user", "Go."), turn("assistant", *blocks, text("Yes.")), turn("user", "More."))
    assert reply == {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}


async def test_a_prefill_is_continued_and_is_then_one_turn_with_its_reply():
    start = turn("user", "Go."), turn("assistant", "It is")
    assert (await chat(messages=list(start))).items() >= {
        "continue_final_message": True,
        "add_generation_prompt": False,
    }.items()
    later = await chat(messages=[*start, turn("assistant", text(" so.")), turn("user", "More.")])
    assert (later["messages"][1], "continue_final_message" in later) == (turn("assistant", "It is so."), False)
    assert await chat(messages=[start[0], turn("assistant", "")]) == await chat(messages=[start[0]])


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"stop_sequences": ["END"], "top_k": 5, "seed": 1}, {"stop": ["END"], "top_k": 5, "seed": 1}),
        ({"metadata": {"user_id": "u"}, "context_management": {"edits": []}, "service_tier": "auto"}, {}),
        ({"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}),
        ({"output_config": {"effort": "max"}}, {"reasoning_effort": "high"}),
        ({"output_config": {"effort": "max"}, "reasoning_effort": "max"}, {"reasoning_effort": "max"}),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}, "chat_template_kwargs": {"thinking": "deep"}},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": "deep"}},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": PARAMETERS}}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": PARAMETERS}}},
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}], "tool_choice": {"type": "auto"}}, {}),
    ],
)
async def test_fields_are_translated_passed_on_or_ignored(asked, sent):
    assert await chat(**asked) == await chat() | sent


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
        ({"type": "tool", "name": "run"}, {"tool_choice": {"type": "function", "function": {"name": "run"}}}),
    ],
)
async def test_a_choice_of_tools(choice, sent):
    assert await chat(tools=TOOLS, tool_choice=choice) == await chat(tools=TOOLS) | sent


async def test_a_tool_keeps_what_a_model_can_use():
    (tool,) = (await chat(tools=[TOOLS[0] | CACHED | {"strict": True, "input_examples": [{"command": "ls"}]}]))["tools"]
    description = 'It can run.\n\nExample inputs: [{"command":"ls"}]'
    assert tool["function"] == {"name": "run", "description": description, "parameters": PARAMETERS, "strict": True}


@pytest.mark.parametrize(
    ("kind", "has", "lacks"),
    [
        ("bash_20250124", "restart", "path"),
        ("text_editor_20250124", "undo_edit", "insert_text"),
        ("text_editor_20250728", "insert_text", "undo_edit"),
        ("memory_20250818", "old_path", "undo_edit"),
        ("computer_20241022", "800 by 600", "scroll"),
        ("computer_20250124", "scroll_amount", "zoom"),
    ],
)
async def test_a_typed_tool_gets_the_schema_of_its_version(kind, has, lacks):
    given = {"type": kind, "name": "it", "display_width_px": 800, "display_height_px": 600}
    written = json.dumps((await chat(tools=[given]))["tools"])
    assert (has in written, lacks in written) == (True, False)


async def test_a_deferred_tool_is_described_where_it_was_found():
    tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
    found = result("a", [{"type": "tool_reference", "tool_name": "look"}])
    sent = await chat(tools=tools, messages=[turn("user", "Go."), turn("assistant", use("a")), turn("user", found)])
    assert '"description":"It can look."' in sent["messages"][2]["content"]
    assert sent["tools"][1]["function"]["defer_loading"] is True
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert await chat(tools=[*tools, hosted_search]) == await chat(tools=TOOLS)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"messages": [turn("user", {"type": "document", "source": {"type": "base64"}})]}, "messages[0]: a document"),
        ({"messages": [turn("user", IMAGE | {"source": {"type": "file"}})]}, "of type 'file'"),
        ({"messages": [turn("user", {"type": "container_upload"})]}, "'container_upload' has no form"),
        ({"messages": [turn("assistant", {"type": "server_tool_use"})]}, "'server_tool_use' has no form"),
        ({"messages": [turn("user", "Go."), turn("user", {"type": "text"})]}, "messages[1] is malformed ('text' is"),
        ({"messages": [turn("user", text(5))]}, "5 is no string"),
        ({"messages": [turn("robot", "Go.")]}, "its role is 'robot'"),
        ({"messages": None}, "messages is None; send a list"),
        ({"messages": []}, "no messages"),
        ({"system": [IMAGE]}, "system is malformed"),
        ({"thinking": "yes"}, "thinking is malformed"),
        ({"compaction": {"type": "summarize"}}, "compaction has no form"),
        ({"n": 2}, "one reply for each call"),
        ({"tools": [{"type": "browser_toolset_20260801"}]}, "tools[0]: a tool of type 'browser_toolset_20260801'"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}},
            "tool_choice: 'web_search' is hosted",
        ),
        ({"tool_choice": {"type": "any"}}, "no tool is left"),
    ],
)
async def test_what_cannot_be_translated_is_refused_by_name(asked, words):
    with pytest.raises(Invalid) as refusal:
        await chat(**asked)
    assert words in refusal.value.detail


async def test_only_the_billing_line_of_a_system_prompt_is_dropped():
    sent = await messages(turn("user", "Go."), system="x-anthropic-billing-header: cc=1;\nBe careful.")
    assert sent[0] == turn("system", "Be careful.")
