"""What the engine gets for a Responses request."""

from functools import partial

import pytest

from rollstitch.errors import Invalid
from tests.capture.apis.agents import PARAMETERS, ResponsesAgent
from tests.capture.apis.engine import translated

chat = partial(translated, ResponsesAgent)
TOOLS = ResponsesAgent.tools
GROUP = {"type": "namespace", "name": "files", "description": "About files.", "tools": TOOLS}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}


def said(role, *texts, **fields):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": t} for t in texts]} | fields


def thought(text, **fields):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]} | fields


def called(id, arguments="{}", **fields):
    return {"type": "function_call", "call_id": id, "name": "run", "arguments": arguments} | fields


def output(id, given):
    return {"type": "function_call_output", "call_id": id, "output": given}


async def messages(*items, **fields):
    return [tuple(message.values()) for message in (await chat(input=list(items), **fields))["messages"]]


def names(sent):
    return [tool["function"]["name"] for tool in sent["tools"]]


async def test_the_leading_instructions_are_one_system_message_and_later_ones_are_the_users():
    items = said("developer", "B", "C"), said("system", "D"), said("user", "E"), said("user", "F")
    assert await messages(*items, said("assistant", "G"), said("developer", "H"), instructions="A") == [
        ("system", "A\n\nB\n\nC\n\nD"),
        ("user", "E\n\nF"),
        ("assistant", "G"),
        ("user", "<system>\nH\n</system>"),
    ]
    assert await chat(input="E") == await chat(input=[said("user", "E")])


async def test_the_items_of_a_reply_are_one_turn():
    image = {"type": "input_image", "image_url": "data:,"}
    reply = thought("Hm."), called("a", namespace="files"), said("assistant", "So."), called("b", "[1")
    _, (_, text, reasoning, calls), *answers = await messages(
        said("user", "Go."), *reply, output("a", [{"type": "input_text", "text": "A"}, image]), output("b", "B")
    )
    assert (text, reasoning) == ("So.", "Hm.")
    assert [call["function"] for call in calls] == [
        {"name": "files__run", "arguments": "{}"},
        {"name": "run", "arguments": '{"invalid_arguments":"[1"}'},
    ]
    assert answers == [
        ("tool", "a", "A"),
        ("tool", "b", "B"),
        ("user", [{"type": "image_url", "image_url": {"url": "data:,"}}]),
    ]


async def test_two_replies_in_a_row_are_two_turns_unless_the_first_was_cut():
    go, first, second = said("user", "Go."), said("assistant", "A"), said("assistant", "B")
    assert (await messages(go, first, second))[1:] == [("assistant", "A"), ("assistant", "B")]
    named = first | {"id": "msg_0_one"}, thought("Hm.", id="rs_0_two"), second | {"id": "msg_0_two"}
    assert (await messages(go, *named))[1:] == [("assistant", "A"), ("assistant", "B", "Hm.")]
    cut = first | {"status": "incomplete"}
    assert (await messages(go, cut, second))[1:] == [("assistant", "AB")]
    resumes = [
        (await chat(input=[go, *last])).get("continue_final_message") for last in ([cut], [first], [cut, second])
    ]
    assert resumes == [True, None, None]


async def test_the_reasoning_of_a_stream_that_failed_leaves_no_trace():
    go, lost, reply = said("user", "Go."), thought("Lost.", id="rs_0_one"), said("assistant", "B", id="msg_0_two")
    assert await messages(go, lost) == await messages(go)
    assert await messages(go, lost, reply, go) == await messages(go, reply, go)


async def test_a_message_from_another_of_codexs_agents_is_the_users():
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    assert await messages({"type": "agent_message", "author": "a", "content": parts}) == [("user", "Task:\n\nCount.")]


async def test_every_tool_becomes_a_function():
    sent = await chat(
        tools=[GROUP, PATCH, {"type": "web_search"}],
        input=[{"type": "additional_tools", "tools": [GROUP | {"name": "functions"}]}, said("user", "Go.")],
    )
    assert names(sent) == ["files__run", "files__look", "patch", "run", "look"]
    first, second, patch, *_ = (tool["function"] for tool in sent["tools"])
    assert first == {"name": "files__run", "description": "About files.\n\nIt can run.", "parameters": PARAMETERS}
    assert second["description"] == "It can look."
    assert patch["parameters"]["properties"]["input"]["description"].endswith("lark grammar:\nstart: A")


async def test_a_choice_of_tools():
    forced = await chat(tools=[PATCH], tool_choice={"type": "custom", "name": "patch"}, parallel_tool_calls=False)
    assert (forced["tool_choice"]["function"], forced["parallel_tool_calls"]) == ({"name": "patch"}, False)
    allowed = await chat(tools=TOOLS, tool_choice={"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]})
    assert (names(allowed), allowed["tool_choice"]) == (["look"], "required")


async def test_the_tools_that_the_agents_own_search_found_are_described_there_and_can_be_called():
    search = {"call_id": "s", "execution": "client"}
    found = search | {"type": "tool_search_output", "tools": [GROUP | {"tools": [TOOLS[0] | {"defer_loading": True}]}]}
    items = [said("user", "Go."), search | {"type": "tool_search_call", "arguments": {"query": "files"}}, found]
    sent = await chat(tools=[{"type": "tool_search", "execution": "client"}], input=items)
    assert (names(sent), sent["tools"][1]["function"]["defer_loading"]) == (["tool_search", "files__run"], True)
    assert sent["messages"][1]["tool_calls"][0]["function"] == {"name": "tool_search", "arguments": '{"query":"files"}'}
    assert '{"name":"files__run",' in sent["messages"][2]["content"]


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ({"max_output_tokens": 9, "top_p": 0.5, "seed": 1}, {"max_tokens": 9, "top_p": 0.5, "seed": 1}),
        ({"prompt_cache_key": "k", "client_metadata": {}, "background": False, "text": {"verbosity": "low"}}, {}),
        ({"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}, {}),
        ({"reasoning": {"effort": "minimal", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "none"}}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}, "strict": True}}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}, "strict": True}}},
        ),
    ],
)
async def test_fields_are_translated_passed_on_or_ignored(asked, sent):
    assert await chat(**asked) == await chat() | sent


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"conversation": "c"}, "conversation has no form"),
        ({"background": True}, "background has no form"),
        ({"input": [{"type": "compaction"}]}, "input[0]: an item of type 'compaction'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "a part of type 'input_file'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "send it as image_url"),
        ({"input": [said("user", "Go."), {"type": "function_call"}]}, "input[1] is malformed ('call_id' is missing)"),
        ({"input": ["Go."]}, "input[0] is malformed"),
        ({"input": [{"type": "item_reference", "id": "theirs"}]}, "input[0] refers to 'theirs'"),
        ({"previous_response_id": 5}, "previous_response_id is malformed"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0]: a tool of type 'local_shell'"),
        ({"tools": [GROUP, TOOLS[0] | {"name": "files__run"}]}, "two tools have the name 'files__run'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "'web_search' is hosted"),
        ({"text": {"format": {"type": "grammar"}}}, "text: a format of type 'grammar'"),
    ],
)
async def test_what_cannot_be_translated_is_refused_by_name(asked, words):
    with pytest.raises(Invalid) as refusal:
        await chat(**asked)
    assert words in refusal.value.detail


async def test_allowed_tools_take_a_namespace_and_refuse_a_name_that_is_not_offered():
    def allowing(*entries):
        return chat(tools=[GROUP, PATCH], tool_choice={"type": "allowed_tools", "mode": "auto", "tools": list(entries)})

    assert names(await allowing({"type": "namespace", "name": "files"}, {"type": "web_search"})) == [
        "files__run",
        "files__look",
    ]
    with pytest.raises(Invalid, match="'run', which is not in tools or lacks its namespace"):
        await allowing({"type": "function", "name": "run"})


async def test_an_item_without_a_role_is_told_so():
    with pytest.raises(Invalid, match=r"input\[0\] is malformed \('role' is missing"):
        await chat(input=[{"content": "Go."}])
