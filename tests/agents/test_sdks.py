"""The manual's recipes for the SDKs."""

from importlib.metadata import version

import pytest

from tests.agents.recipes import stated_version
from tests.agents.rollout import rollout_of
from tests.templates.engine import Reply


def adds_up_to_eight(request):
    if not request.get("tools"):
        return Reply("There are 8.", "The user wants a number.")
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if (total := int(results[-1]) if results else 0) < 8:
        return Reply(reasoning="The user wants more.", calls=[("add", {"a": total, "b": 2})])
    return Reply(f"There are {total}.", "That is all.")


@pytest.mark.parametrize(("sdk", "calls"), [("anthropic", 5), ("openai", 2), ("openai-agents", 5)])
async def test_an_sdks_recipe_gives_one_exact_sample(shell, sdk, calls):
    assert version(sdk) == stated_version(sdk)
    async with rollout_of(shell, adds_up_to_eight) as rollout:
        assert await rollout.play(sdk) == "There are 8."
    assert len(rollout.engine.log) == calls
    rollout.assert_forest(rollout.engine.log)
    rollout.assert_drifted(rollout.engine.log)
    assert rollout.summary == "1 completed"
