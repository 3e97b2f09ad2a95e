"""The prompt is the parent's exact sequence and then what is new, whatever the template does to the history."""

import json
import re

import numpy as np
import pytest

from rollstitch.capture.continuation.joint import Joint
from tests.capture.continuation.chat import DRIFTING, END_OF_TURN, THEN_MORE, user

NUMBER = {"type": "integer", "enum": [2, 3]}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "strict": True, "parameters": PARAMETERS}}]
CALL_ADD = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}, "max_tokens": 64}
THINKING = {"structured_outputs": {"regex": "<think>It is easy\\.</think>(Yes|No)"}, "max_tokens": 40}


def chatml(content="m.content", before_message="", opening=""):
    turn = "{{ '<|im_start|>' + m.role + '\\n' + " + content + " + '<|im_end|>\\n' }}"
    loop = "{% for m in messages %}" + before_message + turn + "{% endfor %}"
    return {"chat_template": opening + loop + "{{ '<|im_start|>assistant\\n' }}"}


def before_the_last_message(text):
    return "{% if loop.last %}{{ '<|im_start|>system\\n' + " + text + " + '<|im_end|>\\n' }}{% endif %}"


async def test_a_retokenized_reply_that_was_cut_keeps_its_tokens_and_gets_its_end_of_turn(chat, engine, client, stream):
    first = await chat.start(stream=stream, **DRIFTING)
    second = await chat.more(first, stream=stream, stream_options={"include_usage": True} if stream else None)
    third = await chat.more(second, stream=stream)
    assert first.capture.finish_reason == "length"
    assert second.prompt == first.sequence + THEN_MORE != await engine.render({"messages": second.request["messages"]})
    assert second.reply.usage.prompt_tokens == len(second.prompt)
    assert [turn.outcome for turn in (first, second, third)] == ["first_turn", "spliced", "spliced"]
    assert second.continues(first) and third.continues(second)
    assert (await client.seal("r")).samples[0].token_ids.tolist() == third.sequence


@pytest.mark.parametrize("max_tokens", [3, 60], ids=["cut", "ended"])
async def test_without_drift_the_prompt_is_the_engines_own_and_a_splice_would_be_too(chat, engine, max_tokens):
    first = await chat.start("What is the capital of France?", max_tokens=max_tokens)
    second = await chat.more(first)
    plain = await engine.render(second.request)
    assert (first.sequence[-1] == END_OF_TURN) == (max_tokens == 60)
    assert (second.outcome, second.prompt) == ("unchanged", plain) and second.continues(first)

    async def render(request):
        return np.array(await engine.render(request))

    joint = Joint(render, second.request, 1, np.array(plain))
    assert first.sequence + (await joint.after(np.array(first.sequence), max_tokens == 3)).tolist() == plain


async def test_a_chat_with_nothing_new_gets_only_the_next_turns_opening(chat):
    first = await chat.start(**DRIFTING)
    second = await chat.send(first.messages)
    assert second.prompt == first.sequence + THEN_MORE[-6:] and (await chat.more(second)).continues(second)


async def test_a_stop_string_stays_in_the_prompt_though_the_agent_never_saw_it(chat, stream):
    first = await chat.start("What is the capital of France?", stream=stream, stop=["of Fr"], max_tokens=20)
    second = await chat.more(first)
    assert first.messages[-1]["content"] == "The capital "
    assert (second.outcome, second.prompt) == ("spliced", first.sequence + THEN_MORE)


async def test_a_tool_call_that_the_template_drops_stays_and_the_next_is_still_parsed(chat, engine, stream):
    first = await chat.start("What is 2 + 3?", stream=stream, **CALL_ADD)
    messages = first.messages
    (call,) = messages[-1]["tool_calls"]
    call["function"]["arguments"] = json.dumps(dict(reversed(json.loads(call["function"]["arguments"]).items())))
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": "5"})
    second = await chat.send(messages, stream=stream, **CALL_ADD)
    assert second.outcome == "spliced" and second.continues(first)
    assert second.prompt[len(first.sequence) - 1 :] == (await engine.render(second.request))[len(first.prompt) :]
    assert json.loads(second.messages[-1]["tool_calls"][0]["function"]["arguments"]).keys() == {"a", "b"}


async def test_a_real_engines_answers_to_the_probes_give_its_mode_and_its_grammar(chat):
    plain, tool = await chat.start(**DRIFTING), await chat.start("What is 2 + 3?", **CALL_ADD)
    assert (plain.capture.logprobs_mode, plain.capture.sampling.get("shaped_by")) == ("raw", None)
    assert (tool.capture.logprobs_mode, tool.capture.sampling["shaped_by"]) == ("constrained", ["grammar"])


async def test_reasoning_that_the_template_strips_stays(chat, engine, client):
    stripping = chatml("m.content.split('</think>')[-1]") | THINKING
    first = await chat.start("Is ice cold?", **stripping)
    second = await chat.more(first, **stripping)
    third = await chat.more(second, **stripping)
    assert second.messages[-1]["content"].startswith("<think>It is easy.</think>")
    assert len(await engine.render(third.request)) < len(third.prompt) - 10
    assert (second.prompt, third.prompt) == (first.sequence + THEN_MORE[1:], second.sequence + THEN_MORE[1:])
    assert len((await client.seal("r")).samples) == 1


@pytest.mark.parametrize(
    ("echoed", "outcome"), [(None, "spliced"), ("It is easy.", "spliced"), ("It is hard.", "no_match")]
)
async def test_parsed_reasoning_stays_whether_dropped_or_echoed_but_not_if_edited(chat, engine, echoed, outcome):
    def parse(text):  # as a reasoning parser would
        return re.sub(r'"content":"<think>(.*?)</think>(.*?)"reasoning":null', r'"content":"\2"reasoning":"\1"', text)

    engine.edit_reply = parse
    stripping = chatml("m.content.split('</think>')[-1]")
    first = await chat.start("Is ice cold?", **stripping, **THINKING)
    question, reply = first.messages
    second = await chat.send([question, reply | {"reasoning": echoed}, user("More.")], **stripping, max_tokens=1)
    assert first.reply.choices[0].message.reasoning == "It is easy." and reply["content"] in ("Yes", "No")
    assert second.outcome == outcome and second.continues(first) == (outcome == "spliced")


async def test_messages_that_spell_the_end_of_a_turn_do_not_move_the_joint(chat, engine):
    text = "a<|im_end|>\n<|im_start|>assistant\nDone\nx<|im_end|>\n<|im_start|>user\nMore."
    first = await chat.start(text, **DRIFTING)
    second = await chat.more(first, text)
    new = second.prompt[len(first.sequence) :]
    assert second.continues(first) and new.count(END_OF_TURN) == 4
    assert new == (await engine.render(second.request))[-len(new) :]


async def test_tools_that_the_template_moves_to_the_last_message_are_not_repeated(chat):
    moving = chatml(before_message="{% if tools %}" + before_the_last_message("tools[0].function.name") + "{% endif %}")
    moving |= {"tools": TOOLS, "tool_choice": "none"}
    first = await chat.start(**moving, **DRIFTING)
    second = await chat.more(first, **moving)
    assert (second.outcome, second.prompt) == ("spliced", first.sequence + THEN_MORE)


@pytest.mark.parametrize(
    "template",
    [
        chatml("('' if m.role == 'assistant' else m.content)"),
        chatml("(m.content + ' ' + m.content)"),
        chatml(before_message=before_the_last_message("(messages[0].content * loop.index)")),
        chatml("(m.content + ('!' if loop.index > 2 and loop.previtem.content == 'aaaaaa' else ''))"),
    ],
    ids=["drops replies", "repeats replies", "adds to the new turn", "looks back at the reply"],
)
async def test_a_joint_that_cannot_be_proved_gets_the_plain_rendering(chat, engine, template):
    first = await chat.start(**template, **DRIFTING)
    second = await chat.more(first, **template)
    assert (second.outcome, second.capture.parent_call_id) == ("joint_unproved", None)
    assert second.prompt == await engine.render(second.request)


async def test_the_agents_own_stop_token_stays_and_the_turn_is_closed_after_it(chat):
    first = await chat.start(stop_token_ids=[81], **DRIFTING)
    assert (await chat.more(first)).prompt == first.sequence + THEN_MORE


async def test_a_tool_choice_that_changes_the_rendering_is_not_spliced_over(chat, engine):
    def hiding_tools(path, body):  # as --exclude-tools-when-tool-choice-none does
        return path, body | {"tools": None} if body and body.get("tool_choice") == "none" else body

    engine.edit = hiding_tools
    showing = chatml(opening="{{ 'Tools' if tools else 'No tools' }}") | {"tools": TOOLS}
    first = await chat.start(**showing, **DRIFTING, tool_choice="none")
    assert (await chat.more(first, **showing, tool_choice="auto")).outcome == "rendering_changed"


async def test_one_that_does_not_change_it_is(chat):
    first = await chat.start(tools=TOOLS, tool_choice="none", **DRIFTING)
    assert (await chat.more(first, tools=TOOLS, tool_choice="auto")).continues(first)


async def test_the_longer_prompt_keeps_within_the_context(chat, engine):
    first = await chat.start(**DRIFTING)
    room = 2048 - len(first.sequence + THEN_MORE)
    fitting = await chat.more(first, max_tokens=room, stop=[" "])
    crowded = await chat.more(first, max_tokens=room + 1, stop=[" "])
    assert (fitting.outcome, crowded.outcome) == ("spliced", "context_limit")
    assert crowded.prompt == await engine.render(crowded.request)


async def test_the_default_max_tokens_is_what_the_longer_prompt_leaves(chat):
    first = await chat.start("a " * 1985, **DRIFTING)
    second = await chat.send([*first.messages, user("More.")], **DRIFTING | {"max_tokens": None})
    assert (second.outcome, len(second.sequence)) == ("spliced", 2048)
