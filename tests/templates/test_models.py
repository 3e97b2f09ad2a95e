"""On the real templates of well-known models, a whole run is one sample that equals the engine's log."""

import pytest

from rollstitch.capture.asking import Asker
from rollstitch.capture.continuation import survey
from rollstitch.capture.deferred import definition_of
from rollstitch.capture.engines.served import ENGINES
from tests.templates.agent import TOOLS, agent_of, user
from tests.templates.engine import Reply, ScriptedVllm
from tests.templates.models import MODELS

LOOK, RUN = ("look", {"command": "the file é", "lines": 3}), ("run", {"command": "the command"})
THOUGHT = "The user wants me to look."


@pytest.mark.parametrize(("front", "stream", "drifts"), [("proxy", True, True), ("middleware", False, False)])
@pytest.mark.parametrize("model", MODELS)
async def test_a_run_with_tools_and_reasoning_is_one_sample(server, client, model, front, stream, drifts):
    fields = {"tools": TOOLS, "stream": stream, "chat_template_kwargs": {"thinking": True}}
    parallel = [RUN] if model in ("llama3.1", "gpt-oss") else [RUN, LOOK]
    async with agent_of(model, server, client, front=front, drifts=drifts, **fields) as agent:
        for reply in (
            Reply(reasoning=THOUGHT, calls=[LOOK]),
            Reply("" if model == "llama3.1" else "Then the command.", calls=parallel),
            Reply("Done.", THOUGHT),
            Reply("The file."),
            Reply(calls=[RUN]),
            Reply("Done."),
        ):
            await agent.gets(reply)
            agent.answers()
        await agent.assert_one_exact_sample()
        agent.assert_shown_each_new_message_as_the_template_does()


@pytest.mark.parametrize("model", MODELS)
async def test_replies_that_are_cut_anywhere_are_closed_and_continued(server, client, model):
    long = "the file " * 40
    async with agent_of(model, server, client, tools=TOOLS, chat_template_kwargs={"thinking": True}) as agent:
        for reply, limits in (
            (Reply(long, long), {"max_tokens": 20}),
            (Reply(long), {"max_tokens": 30}),
            (Reply(calls=[("run", {"command": long})]), {"max_tokens": 90}),
            (Reply("Look at the file, then run."), {"stop": [","]}),
            (Reply("Done."), {}),
        ):
            if reply.calls and model == "gpt-oss":
                continue
            await agent.gets(reply, **limits)
            agent.answers()
        await agent.assert_one_exact_sample()
        agent.assert_shown_each_new_message_as_the_template_does()


@pytest.mark.parametrize(
    ("model", "reply", "joint"),
    [
        ("gpt-oss", Reply("Done."), "Done.<|return|><|start|>user<|message|>More."),
        ("gpt-oss", Reply(calls=[RUN]), 'command"}<|call|><|start|>functions.run to=assistant'),
        ("llama3.1", Reply(calls=[RUN], end="<|eom_id|>"), 'command"}}<|eom_id|><|start_header_id|>ipython'),
        ("qwen3", Reply("Done.", end="<|endoftext|>"), "Done.<|endoftext|>\n<|im_start|>user\nMore."),
        ("glm", Reply("Done."), "Done.<|user|>\nMore."),
        ("glm", Reply("Done.", end="<|endoftext|>"), "Done.<|endoftext|><|user|>\nMore."),
        ("glm", Reply("Done.", end="<|observation|>"), "Done.<|observation|><|user|>\nMore."),
        ("glm", Reply(calls=[RUN]), "</tool_call><|observation|>\n<tool_response>\nMore."),
        ("glm", Reply(calls=[RUN], end="<|user|>"), "</tool_call><|user|><|observation|>\n<tool_response>\nMore."),
    ],
)
async def test_the_models_own_end_token_trains_and_the_next_message_keeps_its_role(server, client, model, reply, joint):
    async with agent_of(model, server, client, tools=TOOLS) as agent:
        await agent.gets(reply)
        agent.answers("More.")
        agent.messages.append(user("And more."))
        await agent.gets(Reply("The file."))
        sample = await agent.assert_one_exact_sample()
        assert joint in agent.engine.template.decode(sample.token_ids)


async def test_a_tool_call_with_an_ending_that_cannot_be_placed_is_not_continued(server, client):
    async with agent_of("gpt-oss", server, client, tools=TOOLS) as agent:
        await agent.gets(Reply(calls=[RUN], end="<|return|>"))
        agent.answers()
        await agent.gets(Reply("Done."))
        assert await agent.outcomes() == ["first_turn", "unknown_ending"]


async def joints(agent, *limits):
    """What follows one tool call under each of these limits."""
    opening, found = agent.messages, []
    for at, limit in enumerate(limits):
        agent.messages = [*opening, user(str(at))]
        await agent.gets(Reply(calls=[RUN]), max_tokens=limit)
        agent.answers("More.")
        await agent.gets(Reply("Done."))
        before, after = agent.engine.log[-2:]
        found.append(agent.engine.template.decode(after.prompt[len(before.sequence) :]))
    return found


@pytest.mark.parametrize("model", MODELS)
async def test_a_tool_call_that_ends_exactly_at_the_limit_is_not_closed_again(server, client, model):
    async with agent_of(model, server, client, tools=TOOLS, drifts=False) as agent:
        whole = await joints(agent, None)
        assert await joints(agent, len(agent.engine.log[0].generated)) == whole


async def test_a_cut_tool_call_is_not_continued_where_nothing_shows_how_to_close_it(server, client):
    async with agent_of("gpt-oss", server, client, tools=TOOLS, drifts=False) as agent:
        await agent.gets(Reply(calls=[RUN]))
        agent.messages.pop()
        length = len(agent.engine.log[0].generated)
        await joints(agent, length - 2, length - 3, length - 4)
        assert (await agent.outcomes())[2::2] == ["unknown_ending"] * 3


@pytest.mark.parametrize("is_prefill", [False, True])
@pytest.mark.parametrize(
    ("model", "end", "spelt", "joint"),
    [
        ("gpt-oss", None, "<|return|>", "Done.<|return|><|start|>user"),
        ("qwen3", "<|endoftext|>", "<|endoftext|>", "Done.<|endoftext|>\n<|im_start|>user"),
        ("glm", "<|endoftext|>", "<|user|>", "Done.<|endoftext|><|user|>"),
    ],
)
async def test_text_that_spells_an_end_token_does_not_move_the_joint(
    server, client, model, end, spelt, joint, is_prefill
):
    async with agent_of(model, server, client) as agent:
        await agent.gets(Reply("Done.", end=end))
        agent.answers("More." if is_prefill else f"cat: {spelt}")
        agent.messages += [{"role": "assistant", "content": f"cat: {spelt} is"}] * is_prefill
        await (agent.resumes if is_prefill else agent.gets)(Reply(" the file."))
        assert joint in agent.engine.template.decode((await agent.assert_one_exact_sample()).token_ids)


def deferred(name, description="Old."):
    function = TOOLS[0]["function"] | {"name": name, "description": description, "defer_loading": True}
    return {"type": "function", "function": function}


@pytest.mark.parametrize(
    ("later", "defined", "outcome"),
    [
        ([deferred("a")], [], "spliced"),
        ([deferred("a")], [deferred("a")], "spliced"),
        ([deferred("a"), deferred("b")], [deferred("b")], "spliced"),
        ([deferred("a"), deferred("b")], [], "rendering_changed"),
        ([deferred("a"), deferred("b", "New.")], [deferred("b")], "rendering_changed"),
        ([deferred("a", "New.")], [], "rendering_changed"),
        ([], [], "rendering_changed"),
    ],
    ids=["kept", "found", "added and found", "added", "defined otherwise", "changed", "removed"],
)
async def test_a_deferred_tool_may_change_only_if_a_message_defines_it(server, client, later, defined, outcome):
    async with agent_of("qwen3", server, client) as agent:
        await agent.gets(Reply("Done."), tools=[*TOOLS, deferred("a")])
        agent.answers("\n".join(definition_of(tool["function"]) for tool in defined))
        for _ in range(2):
            await agent.gets(Reply("Done."), tools=TOOLS + later)
            agent.answers()
        assert await agent.outcomes() == ["first_turn", outcome, "spliced"]


@pytest.mark.parametrize(("model", "outcome"), [("qwen3", "spliced"), ("deepseek", "rendering_changed")])
async def test_a_new_system_message_is_shown_even_if_the_template_moves_it_to_the_start(server, client, model, outcome):
    async with agent_of(model, server, client) as agent:
        await agent.gets(Reply("Done."))
        agent.messages += [{"role": "system", "content": "Be kind."}, user("More.")]
        await agent.gets(Reply("Done."))
        assert await agent.outcomes() == ["first_turn", outcome]
        assert "Be kind." in agent.engine.template.decode(agent.engine.log[-1].prompt)


@pytest.mark.parametrize(
    ("model", "chaining"),
    [("qwen3", {"text", "tool_call"}), ("llama3.1", {"text", "tool_call"}), ("gpt-oss", {"tool_call"})],
)
async def test_a_survey_tells_which_turns_chain_without_help(model, chaining):
    asker = Asker(ScriptedVllm(None, model), {"type": "http", "headers": [], "query_string": b""})
    findings = await survey(asker, ENGINES["vllm"], "m")
    assert {kind for kind, finding in findings.items() if finding.chains} == chaining
    assert [finding.refusal for finding in findings.values()] == [None] * 3
