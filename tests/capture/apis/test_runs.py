"""Whole runs of the real SDKs, on real templates, against an engine whose replies drift."""

import pytest

from tests.capture.apis.agents import agent_of
from tests.capture.support import proxy_of, serving
from tests.templates.engine import Reply, ScriptedVllm

LOOK, RUN = ("look", {"command": "the file é", "lines": 3}), ("run", {"command": "ls"})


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
