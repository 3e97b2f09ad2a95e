"""On the real templates of well-known models, a whole run is one sample that equals the engine's log."""

import pytest

from tests.templates.agent import TOOLS, agent_of
from tests.templates.engine import Reply

LOOK = ("look", {"command": "the file é", "lines": 3})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["qwen3", "llama3.1", "glm", "deepseek"])
async def test_a_run_with_tools_and_reasoning_is_one_sample(server, client, model, stream):
    async with agent_of(model, server, client, front="proxy", tools=TOOLS, stream=stream) as agent:
        for reply in (Reply(reasoning="The user wants it.", calls=[LOOK]), Reply("Done."), Reply("The file.")):
            await agent.gets(reply)
            agent.answers()
        await agent.assert_one_exact_sample()
