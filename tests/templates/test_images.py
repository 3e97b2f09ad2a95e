"""A chat that gains an image at each turn chains for as long as its tokens do."""

import pytest

from tests.templates.agent import agent_of, user
from tests.templates.engine import Reply


def screenshot(url):
    return user([{"type": "text", "text": "Now?"}, {"type": "image_url", "image_url": {"url": url}}])


async def browse(agent, address="data:image/png;base64,AAA{}", drifts_at=None):
    for turn in range(5):
        await agent.gets(Reply("Look at the file.", drifts=turn == drifts_at))
        agent.messages.append(screenshot(address.format(turn)))


@pytest.mark.parametrize("continuation", ["off", "exact"])
async def test_four_screenshots_are_one_sample(server, client, continuation):
    async with agent_of("llama3.1", server, client, continuation=continuation) as agent:
        await browse(agent)
        sample = await agent.assert_one_exact_sample()
        assert [sum(span["offset"] < turn.start for span in sample.media) for turn in sample.turns] == [0, 1, 2, 3, 4]
        if continuation == "exact":
            assert await agent.outcomes() == ["first_turn"] + ["unchanged"] * 4


async def test_drift_among_images_is_named_as_no_ids_can_mend_it(server, client):
    async with agent_of("llama3.1", server, client) as agent:
        await browse(agent, drifts_at=2)
        assert await agent.outcomes() == ["first_turn", "unchanged", "unchanged", "media", "unchanged"]
        samples = (await client.seal("r", mode="forest")).samples
        assert {tuple(sample.token_ids) for sample in samples} == {
            tuple(each.sequence) for each in agent.engine.log[2::2]
        }


async def test_an_image_behind_an_address_may_have_changed_since(server, client):
    async with agent_of("llama3.1", server, client) as agent:
        await browse(agent, "file:///screen{}.png")
        trajectory = await client.seal("r", mode="forest")
        assert (len(trajectory.samples), trajectory.metrics.parent_link_failures) == (4, 0)
