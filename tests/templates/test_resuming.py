"""A request with continue_final_message resumes a cut reply or has the agent's own prefill. Both chain on."""

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from rollstitch.capture.asking import Asker
from rollstitch.capture.continuation.renderer import Renderer
from rollstitch.capture.engines.served import ENGINES
from tests.templates.agent import TOOLS, agent_of
from tests.templates.engine import Reply
from tests.templates.models import MODELS

LONG = Reply("the file " * 40, "The user wants it.")
CALLING = Reply(" at the file", calls=[("run", {"command": "ls"})])


def shown(agent):
    return agent.engine.template.decode(agent.engine.log[-1].prompt)


@pytest.mark.parametrize("model", MODELS)
async def test_a_reply_that_is_resumed_twice_and_the_turn_after_it_are_one_sample(server, client, model):
    async with agent_of(model, server, client, stream=True) as agent:
        await agent.gets(LONG, max_tokens=50)
        await agent.resumes(LONG, max_tokens=9)
        await agent.resumes(Reply(" Done."))
        agent.answers()
        await agent.gets(Reply("Done."))
        await agent.assert_one_exact_sample()
        first, second, third, _ = agent.engine.log
        assert (second.prompt, third.prompt) == (first.sequence, second.sequence)


@pytest.mark.parametrize("model", MODELS)
async def test_an_agents_own_prefills_are_context_in_one_sample(server, client, model):
    async with agent_of(model, server, client, tools=TOOLS) as agent:
        for reply in (Reply(" at the file."), Reply(" at the command."), CALLING):
            agent.messages.append({"role": "assistant", "content": "I look"})
            await agent.resumes(reply)
            assert shown(agent).endswith("I look")
            agent.answers()
        await agent.gets(Reply("Done."))
        await agent.assert_one_exact_sample()
        agent.assert_shown_each_new_message_as_the_template_does()


async def test_a_resumption_that_only_ends_the_turn_is_the_next_turns_parent(server, client):
    async with agent_of("qwen3", server, client) as agent:
        await agent.gets(LONG, max_tokens=50)
        await agent.resumes(Reply())
        agent.answers()
        await agent.gets(Reply("Done."))
        await agent.assert_one_exact_sample()


async def test_what_the_agent_adds_after_a_stop_string_follows_it(server, client):
    async with agent_of("qwen3", server, client) as agent:
        echo = await agent.gets(Reply("Look at the file; then"), stop=[";"])
        echo["content"] += "; It is red."
        await agent.resumes(Reply(" Done."))
        assert shown(agent).endswith("</think>\n\nLook at the file; It is red.")
        await agent.assert_one_exact_sample()


@pytest.mark.parametrize(
    ("reply", "limits", "prefill"),
    [
        (Reply("Look at the file; then"), {"stop": [";"]}, "Look at the file Wait"),
        (Reply("Done."), {}, "Done. Wait"),
        (Reply("Done.", "the file " * 40), {"max_tokens": 20}, "The answer is"),
        (LONG, {"max_tokens": 50}, "the command"),
    ],
    ids=["a stop string is replaced", "the turn had ended", "reasoning is broken off", "the text is edited"],
)
async def test_a_prefill_that_the_replys_tokens_would_belie_forks_from_the_turn_before(
    server, client, reply, limits, prefill
):
    async with agent_of("qwen3", server, client) as agent:
        await agent.gets(Reply("The file."))
        agent.answers()
        (await agent.gets(reply, **limits))["content"] = prefill
        await agent.resumes(Reply(" Done."))
        first, second, third = agent.engine.log
        assert shown(agent).endswith(f"</think>\n\n{prefill}")
        assert third.prompt[: len(first.sequence)] == first.sequence
        assert third.prompt[: len(second.sequence)] != second.sequence


async def test_an_engine_that_cannot_leave_a_turn_open_closes_the_cut_reply_and_opens_another(server, client):
    """As vLLM's Harmony renderer does."""
    async with agent_of("gpt-oss", server, client) as agent:
        engine, closing = agent.engine, {"continue_final_message": False, "add_generation_prompt": True}
        rendering = engine.rendering
        engine.rendering = lambda request: rendering(request | closing)
        await agent.gets(LONG, max_tokens=50)
        await agent.resumes(Reply(" Done."))
        assert shown(agent) == engine.template.decode(engine.log[0].sequence) + "<|end|><|start|>assistant"
        agent.answers()
        await agent.gets(Reply("Done."))
        await agent.assert_one_exact_sample()


async def test_sglangs_renderer_is_not_told_what_its_chat_route_would_ignore():
    async def tokenize(request):
        return JSONResponse({"tokens": [len(await request.json())]})

    sglang = Starlette(routes=[Route("/v1/tokenize", tokenize, methods=["POST"])])
    renderer = Renderer(Asker(sglang, {"type": "http", "headers": []}), ENGINES["sglang"])
    fields = await renderer.render({"messages": [], "continue_final_message": True, "add_generation_prompt": False})
    assert fields.tolist() == [2]
