"""The model goes on from the tool calls that it wrote, however the agent writes them back."""

import json
from copy import deepcopy

import pytest

from tests.templates.agent import TOOLS, agent_of
from tests.templates.engine import Reply
from tests.templates.models import MODELS


def running(*commands):
    return Reply(calls=[("run", {"timeout": "5000", "command": command}) for command in commands])


def rewrite(messages, **function):
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"] |= function


def numbered(index):
    return f"call_{index}"


@pytest.mark.parametrize("ids", [None, numbered], ids=["unique", "numbered"])
@pytest.mark.parametrize("model", MODELS)
async def test_arguments_that_change_at_every_turn_give_one_sample(server, client, model, ids):
    async with agent_of(model, server, client, tools=TOOLS, drifts=False) as agent:
        agent.engine.call_id = ids or agent.engine.call_id
        for turn in range(3):
            await agent.gets(running(f"cd here && {turn}", *["ls"] * (model not in ("llama3.1", "gpt-oss"))))
            rewrite(agent.messages, arguments=f'{{"command": "rewritten {turn}"}}')
            agent.answers()
        await agent.gets(Reply("Done."))
        sample = await agent.assert_one_exact_sample()
        assert "rewritten" not in agent.engine.template.decode(sample.token_ids)
        agent.assert_shown_each_new_message_as_the_template_does()


async def test_a_tools_name_may_be_mended_too(server, client):
    async with agent_of("qwen3", server, client, tools=TOOLS) as agent:
        await agent.gets(Reply(calls=[("Run", {})]))
        rewrite(agent.messages, name="run")
        agent.answers()
        await agent.gets(Reply("Done."))
        await agent.assert_one_exact_sample()


async def test_forks_with_the_same_numbered_ids_are_told_apart_by_their_arguments_at_every_later_turn(server, client):
    async with agent_of("qwen3", server, client, tools=TOOLS) as agent:
        agent.engine.call_id, opening, chats = numbered, agent.messages, []
        for command in ("one", "other"):
            agent.messages = deepcopy(opening)
            await agent.gets(running(command))
            chats.append(agent.messages)
        for _ in range(2):
            for agent.messages in chats:
                agent.answers()
                await agent.gets(running("the same"))
        log = agent.engine.log
        assert await agent.outcomes() == ["first_turn"] * 2 + ["spliced"] * 4
        for parent, call in zip(log, log[2:], strict=False):
            assert call.prompt[: len(parent.sequence)] == parent.sequence


async def test_a_rewrite_that_could_be_of_either_fork_starts_a_new_chain(server, client):
    async with agent_of("qwen3", server, client, tools=TOOLS) as agent:
        agent.engine.call_id, opening = numbered, agent.messages
        for command in ("one", "other"):
            agent.messages = deepcopy(opening)
            await agent.gets(running(command))
        rewrite(agent.messages, arguments="{}")
        for _ in range(2):
            agent.answers()
            await agent.gets(running("the same"))
        assert (await agent.outcomes())[2:] == ["ambiguous", "spliced"]


async def as_a_side_call(agent, reply):
    agent.http.headers["x-side-call"] = "true"
    await agent.gets(reply)
    del agent.http.headers["x-side-call"]


async def unsupported(agent, reply):
    await agent.gets(reply, return_prompt_text=True)


async def in_a_stream_that_breaks_off(agent, reply):
    agent.engine.script, agent.engine.breaks_off = lambda _: reply, True
    request = {"model": "m", "messages": agent.messages, "stream": True} | agent.fields
    await agent.http.post("chat/completions", json=request)
    agent.engine.breaks_off = False
    function = {"name": "run", "arguments": json.dumps(reply.calls[0][1])}
    agent.messages.append(
        {"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]}
    )


@pytest.mark.parametrize(("changes", "outcome"), [({}, "no_match"), ({"arguments": "{}"}, "ambiguous")])
@pytest.mark.parametrize("gets", [as_a_side_call, unsupported, in_a_stream_that_breaks_off])
async def test_a_call_that_is_no_parent_is_not_taken_for_a_rewrite_of_another(server, client, gets, changes, outcome):
    async with agent_of("qwen3", server, client, tools=TOOLS) as agent:
        agent.engine.call_id = numbered
        await agent.gets(running("discarded"))
        agent.messages.pop()
        await gets(agent, running("ls"))
        rewrite(agent.messages, **changes)
        for _ in range(2):
            agent.answers()
            await agent.gets(Reply("Done."))
        assert (await agent.outcomes())[-2:] == [outcome, "spliced"]
        assert "discarded" not in agent.engine.template.decode(agent.engine.log[-1].prompt)


@pytest.mark.parametrize("edited", ["a result", "a call that the model never made"])
async def test_any_other_change_is_shown_to_the_model(server, client, edited):
    async with agent_of("qwen3", server, client, tools=TOOLS) as agent:
        function = {"name": "run", "arguments": '{"command": "an example"}'}
        agent.messages.append(
            {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
        )
        for _ in range(2):
            agent.answers()
            await agent.gets(running("ls"))
        if edited == "a result":
            agent.messages[-2]["content"] = "changed"
        else:
            function["arguments"] = '{"command": "changed"}'
        agent.answers()
        await agent.gets(Reply("Done."))
        assert await agent.outcomes() == ["no_match", "spliced", "no_match"]
        assert "changed" in agent.engine.template.decode(agent.engine.log[-1].prompt)
