"""``previous_response_id`` and item references work on any replica, and store each item once."""

import json

import openai
import pytest

from rollstitch.records.capture import Capture
from tests.capture.apis.agents import ResponsesAgent, agent_of
from tests.capture.apis.engine import call, say
from tests.capture.support import with_middleware


@pytest.fixture
def kind():
    return ResponsesAgent


@pytest.fixture
def elsewhere(engine, server, client):
    """Makes one call through a middleware that has just started."""

    async def ask(**fields):
        async with with_middleware(engine, server) as url, agent_of(ResponsesAgent, client, url, False) as agent:
            return await agent.ask(**fields)

    return ask


async def stored(client):
    records = (await client.captures("r")).records
    return json.dumps([record.output_items for record in records if isinstance(record, Capture)])


def sent(engine):
    return engine.requests[-1].asked["messages"]


async def test_a_chain_of_responses_is_the_whole_history_here_and_elsewhere(agent, engine, elsewhere):
    previous = None
    for turn in range(3):
        say(engine, {"reasoning": "Hm."}, {"content": f"A{turn}"}, call("run", "{}", f"functions.run:{turn}"))
        history, agent.history = agent.history, agent.history[-1:]
        previous = (await agent.ask(previous_response_id=previous, instructions=f"Rule {turn}.")).id
        agent.history = history + agent.history[1:]
        agent.answer(f"Result {turn}")
    await agent.ask(store=False)
    whole = sent(engine)
    await agent.ask(previous_response_id=previous, input=agent.history[12:13])
    assert (sent(engine), len(whole)) == (whole, 7)
    await elsewhere(previous_response_id=previous, input=agent.history[12:13])
    assert sent(engine) == whole


@pytest.mark.parametrize("moves", [False, True], ids=["one replica", "a new replica for each call"])
async def test_a_history_that_is_sent_whole_each_time_is_stored_once(agent, engine, client, elsewhere, moves):
    say(engine, {"content": "A"})
    for turn in range(4):
        reply = await (elsewhere if moves else agent.ask)(input=agent.history)
        agent.history = [
            *agent.history[: 2 * turn + 1],
            reply.output[0].to_dict(),
            {"role": "user", "content": f"Q{turn}"},
        ]
    text = await stored(client)
    assert [text.count(words) for words in ("Look at the file.", "Q0", "Q1", "Q2")] == [1] * 4
    await elsewhere(previous_response_id=reply.id, input="Q3")
    assert [message["content"] for message in sent(engine)][::2] == ["Look at the file.", "Q0", "Q1", "Q2", "Q3"]
    assert "Q0" not in repr(await client.seal("r", format="response")) + repr(await client.rollout("r"))


async def test_an_edited_history_is_stored_as_edited(agent, engine, elsewhere):
    say(engine, {"content": "A"})
    await agent.ask()
    agent.answer()
    agent.history[0] = {"role": "user", "content": "Edited."}
    await elsewhere(previous_response_id=(await agent.ask()).id, input="Last.")
    assert [message["content"] for message in sent(engine)] == ["Edited.", "A", "More.", "A", "Last."]


async def test_a_rollout_id_that_is_used_again_keeps_nothing_of_the_last(agent, engine, client, elsewhere):
    say(engine, {"content": "A"})
    old = await agent.ask()
    await agent.ask(previous_response_id=old.id, input="More.")
    await client.delete("r")
    question = {"role": "user", "content": "Look at the file."}
    reply = await agent.ask(input=[question, {"role": "assistant", "content": "B"}, question])
    await elsewhere(previous_response_id=reply.id, input="More.")
    assert [message["content"] for message in sent(engine)][:2] == ["Look at the file.", "B"]
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        await agent.ask(previous_response_id=old.id)


async def test_a_reference_stands_for_its_item(agent, engine, elsewhere):
    say(engine, {"reasoning": "Hm"}, {"content": "A"}, {"reasoning": "m."}, call("run"), call("look", "{}", "b", 1))
    await agent.ask()
    agent.answer()
    history = agent.history
    await agent.ask()
    whole = sent(engine)
    await elsewhere(input=[{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history])
    assert sent(engine) == whole


async def test_what_was_not_stored_or_is_another_rollouts_is_not_found(agent, client, url):
    unstored = await agent.ask(store=False)
    assert "Look at the file." not in await stored(client)
    async with agent_of(ResponsesAgent, client, url, False, rollout_id="other") as other:
        foreign = await other.ask()
    for reply in (unstored, foreign):
        with pytest.raises(openai.BadRequestError) as refusal:
            await agent.ask(previous_response_id=reply.id)
        assert refusal.value.code == "previous_response_not_found"
