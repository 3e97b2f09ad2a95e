"""A limit on the reply gives way to the context, where the engine would refuse the call."""

import pytest

from tests.capture.support import agent_at, complete, proxy_of, serving
from tests.support import codes
from tests.templates.engine import Reply, ScriptedVllm

LONG_REPLY = Reply("word " * 20_000)


@pytest.mark.parametrize("continuation", ["off", "exact"])
@pytest.mark.parametrize(("limit", "is_reached"), [(32_000, False), (9_990, False), (50, True)])
async def test_a_reply_gets_its_limit_or_what_the_context_leaves(server, client, continuation, limit, is_reached):
    engine = ScriptedVllm(lambda _: LONG_REPLY, "qwen3", context=10_000)
    await client.configure(model="m")
    async with (
        serving(engine) as upstream,
        proxy_of(server, upstream, continuation=continuation) as url,
        agent_at(client.base_url(url, "r")) as agent,
    ):
        usage = (await complete(agent, False, max_tokens=limit)).usage
    assert usage.completion_tokens == (limit if is_reached else 10_000 - usage.prompt_tokens)
    trajectory = await client.seal("r")
    assert (codes(trajectory), trajectory.ending) == ([], "truncated")
    counted = [path for path, _ in engine.asked if path == "/tokenize"]
    assert len(counted) == (limit == 9_990)


async def test_without_settings_the_engine_gets_the_agents_limit(server, client):
    engine = ScriptedVllm(lambda _: LONG_REPLY, "qwen3", context=10_000)
    async with (
        serving(engine) as upstream,
        proxy_of(server, upstream) as url,
        agent_at(client.base_url(url, "r")) as agent,
    ):
        await complete(agent, False, max_tokens=9_990)
    assert (engine.log[0].request["max_tokens"], [path for path, _ in engine.asked].count("/tokenize")) == (9_990, 0)
