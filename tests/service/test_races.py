"""Writers that race a seal, a new attempt or each other."""

import asyncio

import pytest

from tests.service.wire import (
    A,
    B,
    chat,
    outcome,
    problem,
    push,
    seal,
    verdict,
)
from tests.support import call, event


@pytest.mark.parametrize("place", [1, 6, 12])
async def test_the_snapshot_holds_exactly_the_acknowledged_captures(http, place):
    records = list(chat(16))
    requests = [push(http, record) for record in records]
    requests.insert(place, seal(http))
    replies = await asyncio.gather(*requests)
    sealed = replies.pop(place).json()
    assert {reply.status_code for reply in replies} <= {200, 409}
    acknowledged = {r["model_call_id"] for r, reply in zip(records, replies, strict=True) if reply.status_code == 200}
    assert {each["model_call_id"] for each in sealed["calls"]} == acknowledged


async def test_of_rival_seals_one_sets_the_reward(http):
    await push(http, A)
    replies = await asyncio.gather(*(seal(http, reward=reward) for reward in range(6)))
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5


async def test_of_identical_pushes_one_is_new(http):
    replies = await asyncio.gather(*(push(http, A) for _ in range(6)))
    assert sorted(map(outcome, replies)) == [(200, 0, 1, [])] * 5 + [(200, 1, 0, [])]


async def test_writers_that_race_a_new_attempt_leave_nothing_in_it(http):
    requests = [push(http, record) for record in chat(10)]
    requests.insert(5, http.post("/v1/rollouts", json={"rollout_id": "r", "attempt": 1}))
    await asyncio.gather(*requests)
    await push(http, call("a", [1], [9], attempt=1))
    assert verdict(await seal(http)) == [9]


@pytest.mark.parametrize(
    ("records", "facts"), [([event("begin", "b")], {}), ([], {"expected_calls": 2}), ([], {"terminal_call_id": "b"})]
)
async def test_a_seal_waits_for_begun_expected_and_terminal_calls(http, records, facts):
    await push(http, A, *records)
    sealing = asyncio.create_task(seal(http, wait_seconds=30, **facts))
    await asyncio.sleep(0.05)
    assert not sealing.done()
    await push(http, B)
    assert verdict(await sealing) == [3, 5]


async def test_a_seal_that_waits_in_vain_masks(http):
    await push(http, A)
    assert verdict(await seal(http, wait_seconds=0.02, expected_calls=2)) == ["call_missing"]


@pytest.mark.parametrize("attempt", [0, 1])
async def test_a_waiting_seal_never_gives_its_reward_to_a_later_use_of_the_id(http, attempt):
    await push(http, A)
    sealing = asyncio.create_task(seal(http, wait_seconds=30, expected_calls=2, reward=1))
    await asyncio.sleep(0.3)
    if attempt:
        await http.post("/v1/rollouts", json={"rollout_id": "r", "attempt": attempt})
    else:
        await http.delete("/v1/rollouts/r")
    await push(http, A | {"attempt": attempt}, B | {"attempt": attempt})
    assert problem(await sealing) == (409, "wrong_attempt")
    assert (await seal(http, reward=0)).json()["reward"] == 0
