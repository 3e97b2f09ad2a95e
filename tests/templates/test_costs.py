"""What a continued call asks of the engine and of the service."""

import pytest

from rollstitch import AsyncClient
from rollstitch.capture.continuation import lineage
from tests.templates.agent import TOOLS, agent_of
from tests.templates.engine import Reply
from tests.templates.models import MODELS, Model
from tests.templates.template import Template

CALL = Reply(calls=[("run", {"command": "the file"})])


async def renderings(agent, reply, **fields):
    """How many the call costs of the whole history, and how many without it."""
    agent.answers()
    before = len(agent.engine.asked)
    await agent.gets(reply, **fields)
    chats = [body["messages"] for path, body in agent.engine.asked[before:] if path.endswith("/render")]
    whole = sum(agent.messages[1] in chat for chat in chats)
    return whole, len(chats) - whole


@pytest.mark.parametrize("model", ["qwen3", "glm", "gpt-oss"])
async def test_a_drifted_call_costs_one_rendering_of_the_history(server, client, model):
    async with agent_of(model, server, client, tools=TOOLS) as agent:
        await agent.gets(Reply("Done."))
        agent.engine.asked.clear()
        costs = [await renderings(agent, reply) for reply in (CALL, CALL, Reply("Done."), CALL)]
        after_text = (1, 4 if model == "gpt-oss" else 3)
        assert costs == [after_text, (1, 4), (1, 4), after_text]
        assert [path for path, _ in agent.engine.asked].count("/v1/models") == 1
        assert (await renderings(agent, CALL, tool_choice="auto"))[0] == 1
        await agent.assert_one_exact_sample()


async def test_one_that_has_not_drifted_costs_no_other_and_a_resumed_one_not_even_that(server, client):
    async with agent_of("llama3.1", server, client, drifts=False) as agent:
        await agent.gets(Reply("Done."))
        assert await renderings(agent, Reply("the file " * 9), max_tokens=5) == (1, 0)
        agent.engine.asked.clear()
        await agent.resumes(Reply("Done."))
        assert [len(body["messages"]) for _, body in agent.engine.asked if body] == [2, 2]


async def test_a_template_that_numbers_the_messages_costs_two(server, client):
    turn = "<|im_start|>{{ m.role }} {{ loop.index }}\n{{ m.content }}<|im_end|>\n"
    template = Template("{% for m in messages %}" + turn + "{% endfor %}<|im_start|>assistant\n")
    async with agent_of(Model(template, lambda *_: [], MODELS["qwen3"]().closing), server, client) as agent:
        await agent.gets(Reply("Done."))
        assert await renderings(agent, Reply("Done.")) == (2, 3)
        await agent.assert_one_exact_sample()
        agent.assert_shown_each_new_message_as_the_template_does()


@pytest.mark.parametrize(("cached_bytes", "reads"), [(2**20, 0), (100, 3)])
async def test_a_parents_tokens_are_read_only_if_they_are_not_cached(server, client, monkeypatch, cached_bytes, reads):
    captures, asked = AsyncClient.captures, []

    async def watched(self, rollout_id, **query):
        asked.append(query.get("prompts"))
        return await captures(self, rollout_id, **query)

    monkeypatch.setattr(AsyncClient, "captures", watched)
    monkeypatch.setattr(lineage, "_CACHED_BYTES", cached_bytes)
    async with agent_of("qwen3", server, client) as agent:
        for _ in range(4):
            await agent.gets(Reply("Done."))
            agent.answers()
        assert asked.count("full") == reads
        await agent.assert_one_exact_sample()
