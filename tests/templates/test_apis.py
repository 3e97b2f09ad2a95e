"""Whole runs of the real SDKs, on real templates, against an engine whose replies drift."""

import json
import random
from contextlib import asynccontextmanager

import anthropic
import pytest

from rollstitch.capture.fields import omitting
from tests.capture.apis.agents import MessagesAgent, ResponsesAgent, agent_of
from tests.capture.support import agent_at, proxy_of, serving, with_middleware
from tests.templates.engine import Reply, ScriptedVllm

LOOK, RUN = ("look", {"command": "the file é", "lines": 3}), ("run", {"command": "ls"})


@pytest.fixture(params=[MessagesAgent, ResponsesAgent], ids=["messages", "responses"])
def kind(request):
    return request.param


@pytest.mark.parametrize("model", ["qwen3", "glm"])
async def test_a_run_with_tools_and_reasoning_is_one_exact_sample(server, client, kind, stream, model):
    replies = [Reply(reasoning="The user wants it.", calls=[LOOK, RUN]), Reply("Done."), Reply("The file.")]
    engine = ScriptedVllm(lambda _: replies[len(engine.log)], model, drifts=True)
    async with (
        serving(engine) as upstream,
        proxy_of(server, upstream, continuation="exact") as url,
        agent_of(kind, client, url, stream) as agent,
    ):
        for _ in replies:
            reply = await agent.ask(tools=kind.tools)
            agent.answer()
    (sample,) = (await client.seal("r", terminal_response_id=reply.id)).samples
    engine.assert_exact(sample)


@asynccontextmanager
async def running(kind, server, client, replies, stream=True):
    """At its end the replies must be one exact sample."""
    engine = ScriptedVllm(lambda _: replies[len(engine.log)], drifts=True)
    async with (
        with_middleware(engine, server, continuation="exact") as url,
        agent_of(kind, client, url, stream) as agent,
    ):
        yield agent, engine
    trajectory = await client.seal("r")
    assert (len(trajectory.samples), len(engine.log)) == (1, len(replies)), trajectory.breaks
    engine.assert_exact(trajectory.samples[0])


async def test_any_reply_matches_its_own_call(server, client, kind, stream):
    chance, texts = random.Random(0), ["", "", "\n\n", " Done. ", 'é"\U0001f600']
    arguments = [{}, {"n": 2**70, "x": 1.0, "s": "é"}, "", '{"command": "l', "[1]"]
    replies = [
        Reply(*chance.choices(texts, k=2), [("run", each) for each in chance.choices(arguments, k=chance.randrange(3))])
        for _ in range(20)
    ]
    async with running(kind, server, client, replies, stream) as (agent, engine):
        engine.call_id = lambda index: chance.choice(["call_{}_{}", "functions.run:{}{}"]).format(
            len(engine.log), index
        )
        for _ in replies:
            await agent.ask(tools=kind.tools)
            agent.answer()


async def test_a_reply_matches_its_call_in_another_api_too(server, client):
    replies = [Reply("I look.", "The user wants it.", [LOOK]), Reply("Done."), Reply("The file.")]
    async with running(MessagesAgent, server, client, replies) as (agent, engine):
        thinking, text, use = (await agent.ask(tools=agent.tools)).content
        items = [
            *ResponsesAgent.minimal["input"],
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": thinking.thinking}]},
            {"role": "assistant", "content": text.text},
            {"type": "function_call", "call_id": use.id, "name": use.name, "arguments": json.dumps(use.input)},
            {"type": "function_call_output", "call_id": use.id, "output": "It is empty."},
        ]
        async with agent_at(agent.sdk.base_url.join("v1")) as other:
            reply = await other.responses.create(model="m", input=items, tools=ResponsesAgent.tools)
            sent = engine.log[-1].request
            turns = [{"role": "assistant", "content": reply.output_text}, {"role": "user", "content": "More."}]
            await other.chat.completions.create(model="m", messages=sent["messages"] + turns, tools=sent["tools"])


async def test_a_chain_of_stored_responses_is_one_exact_sample(server, client):
    replies = [Reply(reasoning="The user wants it.", calls=[LOOK]), Reply("Done."), Reply("The file.")]
    async with running(ResponsesAgent, server, client, replies) as (agent, _):
        previous = None
        for _ in replies:
            previous = (await agent.ask(tools=agent.tools, input=agent.history[-1:], previous_response_id=previous)).id
            agent.answer()


async def test_a_prefill_and_the_turn_after_it_are_one_exact_sample(server, client):
    async with running(MessagesAgent, server, client, [Reply(" the file."), Reply("Done.")]) as (agent, _):
        agent.history.append({"role": "assistant", "content": "It is"})
        await agent.ask()
        agent.answer()
        await agent.ask()


async def test_a_tool_that_a_search_finds_in_mid_run_keeps_it_one_exact_sample(server, client):
    async with running(MessagesAgent, server, client, [Reply(calls=[RUN]), Reply(calls=[LOOK])]) as (agent, engine):
        run, look = agent.tools
        await agent.ask(tools=[run])
        agent.answer([{"type": "tool_reference", "tool_name": "look"}])
        await agent.ask(tools=[run, look | {"defer_loading": True}])
    assert engine.template.decode(engine.log[1].prompt).count("It can look.") == 1


async def test_anthropics_tool_runner_falls_back_on_the_whole_history(server, client):
    @anthropic.beta_async_tool
    async def run(command: str) -> str:
        """It can run."""
        return "It ran."

    replies = [Reply(calls=[RUN])] * 3 + [Reply("Done.")]
    async with running(MessagesAgent, server, client, replies) as (agent, _):
        last = await agent.sdk.beta.messages.tool_runner(**agent.minimal, tools=[run]).until_done()
    assert last.content[0].text == "Done."


async def test_a_thread_is_sent_again_whole(server, client):
    async with running(MessagesAgent, server, client, [Reply("The file."), Reply("Done.")]) as (agent, _):
        thread = agent.sdk.beta.messages.thread(model="m", max_tokens=99)
        for text in ("Look.", "More."):
            await thread.send({"role": "user", "content": text})


async def test_a_count_is_the_length_of_the_prompt_and_records_nothing(server, client, kind):
    engine = ScriptedVllm(lambda _: Reply("Done."))
    async with with_middleware(engine, server) as url, agent_of(kind, client, url, False) as agent:
        count = agent.sdk.messages.count_tokens if kind is MessagesAgent else agent.sdk.responses.input_tokens.count
        counted = await count(**omitting(kind.minimal, "max_tokens"), tools=kind.tools)
        assert not (await client.rollouts()).rollouts
        await agent.ask(tools=kind.tools)
    assert counted.input_tokens == len(engine.log[0].prompt)
