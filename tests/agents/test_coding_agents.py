"""The real Claude Code, Codex and opencode, run by the manual's recipes. Their tools really run."""

import json
from collections import defaultdict

import pytest

from tests.agents.coding_agents import AGENTS, ClaudeCode
from tests.agents.recipes import stated_version
from tests.agents.rollout import CONTEXT, TASK, rollout_of
from tests.templates.engine import Reply
from tests.templates.models import MODELS

SUBTASK = "Weigh the feathers."
DONE = Reply("The work is done.", "Nothing is left.")
ONE_CALL_A_TURN = ("llama3.1", "gpt-oss")


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.program)
def agent(request):
    return request.param


class Policy:
    """A script that knows which conversation each of its replies belongs to."""

    def __init__(self, agent, shell):
        self.agent, self.folder = agent, shell.folder
        self.plans = defaultdict(list)  # the replies left for each conversation, or functions of the request
        self._conversations = []

    def __call__(self, request):
        is_title = "title generator" in json.dumps(request["messages"][0])
        self._conversations.append(conversation := "title" if is_title else self.conversation_of(request))
        reply = self.plans[conversation].pop(0) if self.plans[conversation] else DONE
        return reply(request) if callable(reply) else reply

    def conversation_of(self, request):
        return "main" if TASK in json.dumps(request["messages"]) else "sub-agent"

    def runs(self, *steps, text="", prints="echo fine"):
        calls = [self.agent.command(f"{prints}; touch step-{step}", self.folder) for step in steps]
        return Reply(text, "The user wants me to run the command.", calls)

    def steps_taken(self):
        return sorted(path.name.removeprefix("step-") for path in self.folder.glob("step-*"))

    def calls(self, rollout, conversation):
        return [call for call, own in zip(rollout.engine.log, self._conversations, strict=True) if own == conversation]


class Verbose(Policy):
    """It fills the context until it is asked for a summary, and then takes two more steps."""

    def __init__(self, agent, shell):
        super().__init__(agent, shell)
        self.plans["before"] = [self.runs(f"{step:02}", prints="seq 1000") for step in range(30)]
        self.plans["summary"] = [Reply("<summary>Some pebbles are counted.</summary>", "Say what is done.")]
        self.plans["after"] = [self.runs("y"), self.runs("z")]

    def conversation_of(self, request):
        if not self.plans["summary"]:
            return "after"
        # A summary is asked for without tools, or without the latest steps.
        has_every_step = all(f"step-{step}" in json.dumps(request["messages"]) for step in self.steps_taken())
        return "before" if request.get("tools") and has_every_step else "summary"


async def test_the_manual_names_the_version_that_runs(shell, agent):
    assert stated_version(agent.name) in (await shell.run("sh", f"{agent.program} --version")).split()


@pytest.mark.parametrize("model", MODELS)
async def test_a_task_of_five_tool_calls_is_one_exact_sample(shell, agent, model):
    policy = Policy(agent, shell)
    # Claude Code leaves a blank text out of its history. Two of the models cannot say anything beside a call.
    blank, remark = ("", "") if model in ONE_CALL_A_TURN else ("\n", "Now the second, naïvely. ")
    together = [policy.runs(3), policy.runs(4)] if model in ONE_CALL_A_TURN else [policy.runs(3, 4)]
    policy.plans["main"] = [policy.runs(1, text=blank), policy.runs(2, text=remark), *together, policy.runs(5)]
    # Llama's template indents the tools, which is long in the engine's small vocabulary.
    async with rollout_of(shell, policy, model, 2 * CONTEXT) as rollout:
        assert DONE.text in await rollout.play(agent.name)
        assert not (await rollout.client.trajectory("r1", mode="single")).mask_sample, rollout.outcomes
    assert policy.steps_taken() == list("12345")
    rollout.assert_forest(chain := policy.calls(rollout, "main"))
    rollout.assert_drifted(chain)
    assert rollout.summary == "1 completed"
    assert (rollout.dispositions["side_call"], rollout.dispositions["cancelled"]) == (agent.side_calls, 0)
    assert len(rollout.engine.log) == len(chain) + agent.side_calls
    if agent.program == "claude":
        assert f"cd {shell.folder}" in rollout.engine.template.decode(chain[-1].prompt)
        assert f"cd {shell.folder}" not in json.dumps(chain[-1].request["messages"])


async def test_a_sub_agent_is_a_second_sample(shell, agent):
    policy = Policy(agent, shell)
    delegation = [
        lambda request, call=call: Reply(reasoning="Get help.", calls=[call(request)])
        for call in agent.delegation(SUBTASK)
    ]
    policy.plans["main"] = [policy.runs(1), *delegation, policy.runs(2), policy.runs(3)]
    policy.plans["sub-agent"] = [policy.runs("a"), policy.runs("b")]
    async with rollout_of(shell, policy) as rollout:
        await rollout.play(agent.name)
    assert policy.steps_taken() == list("123ab")
    rollout.assert_forest(policy.calls(rollout, "main"), policy.calls(rollout, "sub-agent"))
    assert rollout.summary == "2 completed"


async def test_a_compaction_gives_what_came_before_the_summary_and_what_follows(shell, agent):
    policy = Verbose(agent, shell)
    async with rollout_of(shell, policy) as rollout:
        await rollout.play(agent.name, agent.status_after_compaction)
    assert len(policy.steps_taken()) >= 4
    assert policy.steps_taken()[-2:] == ["y", "z"]
    assert rollout.dispositions["cancelled"] == agent.overflows
    rollout.assert_forest(*(policy.calls(rollout, part) for part in ("before", "summary", "after")))
    assert rollout.summary == "3 completed"


async def test_max_calls_stops_the_agent_at_its_first_refusal(shell, agent):
    policy = Policy(agent, shell)
    policy.plans["main"] = [policy.runs(step) for step in range(9)]
    async with rollout_of(shell, policy) as rollout:
        await rollout.client.configure(max_calls=3)
        await rollout.play(agent.name, status=1)
    assert policy.steps_taken() == list("012")
    assert rollout.dispositions["cancelled"] == 1
    rollout.assert_forest(policy.calls(rollout, "main"))
    assert rollout.summary == "1 truncated"


async def test_a_policys_mistakes_stay_in_its_one_sample(shell, agent):
    policy = Policy(agent, shell)
    tool, arguments = agent.command("echo fine", shell.folder)
    mistakes = [("no_such_tool", {}), (tool.swapcase(), arguments), (tool, {"no_such_field": 1}), (tool, '{"cut": ')]
    policy.plans["main"] = [*(Reply(reasoning="Try it.", calls=[call]) for call in mistakes), policy.runs(1)]
    async with rollout_of(shell, policy) as rollout:
        await rollout.play(agent.name)
    assert policy.steps_taken() == ["1"]
    rollout.assert_forest(policy.calls(rollout, "main"))


async def test_a_reply_cut_by_max_tokens_is_continued_or_ends_the_rollout(shell, agent):
    policy = Policy(agent, shell)
    policy.plans["main"] = [policy.runs(1), Reply("More. " * 500, "Say it all."), policy.runs(2)]
    async with rollout_of(shell, policy) as rollout:
        await rollout.client.configure(sampling={"temperature": 1.0, "max_tokens": 400})
        await rollout.play(agent.name, status=1 if agent.program == "codex" else 0)
    rollout.assert_forest(chain := policy.calls(rollout, "main"))
    assert len(chain[1].generated) == 400
    assert rollout.summary == ("1 completed" if agent.program == "claude" else "1 truncated")


@pytest.mark.parametrize("agent", [ClaudeCode()], ids=["claude"])
async def test_a_reply_that_the_agent_drops_is_a_branch(shell, agent):
    policy = Policy(agent, shell)
    policy.plans["main"] = [policy.runs(1), Reply(reasoning="Only a thought."), policy.runs(2)]
    async with rollout_of(shell, policy) as rollout:
        await rollout.play(agent.name)
    first, dropped, *rest = policy.calls(rollout, "main")
    rollout.assert_forest([first, dropped], [first, *rest])
