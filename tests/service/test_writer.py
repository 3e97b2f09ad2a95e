"""The writer answers after the commit and no sooner, and keeps the event loop free while its store is slow."""

import asyncio
import threading
import time
from dataclasses import dataclass

import pytest

from rollstitch.errors import Unavailable
from rollstitch.ledger.ledger import NeedsWholeLog
from rollstitch.service.writer import Operation
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Key
from tests.service.in_process import GatedStore, push, service_on
from tests.service.wire import A, B


@pytest.fixture
def store(tmp_path):
    return GatedStore(open_store(str(tmp_path)))


async def test_neither_a_push_nor_its_resend_is_answered_before_the_commit(store):
    async with service_on(store) as service:
        await push(service, "run", A)
        first = await store.held(push(service, "run", B))
        resend = asyncio.create_task(push(service, "run", B))
        done, _ = await asyncio.wait([first, resend], timeout=0.1)
        assert (done, store.stored().length) == (set(), 1)
        store.gate.set()
        assert ((await first).accepted, (await resend).duplicates, store.stored().length) == (1, 1, 2)


async def test_a_push_whose_commit_failed_is_new_when_it_comes_again(store):
    async with service_on(store) as service:
        await push(service, "run", A)
        store.failures.append(Unavailable("store_unavailable", "the disk is away"))
        first = await store.held(push(service, "run", B))
        resend = asyncio.create_task(push(service, "run", B))
        store.gate.set()
        with pytest.raises(Unavailable):
            await first
        assert ((await resend).accepted, store.stored().length) == (1, 2)


@dataclass
class SlowWrite(Operation):
    mostly_writes = True

    def apply(self, rollout):
        time.sleep(0.01)
        rollout.save_head()
        return threading.current_thread() is threading.main_thread()


async def test_closing_finishes_the_round_under_way_and_the_one_that_waits(store):
    async with service_on(store) as service:
        await push(service, "run", A)
        under_way = await store.held(push(service, "run", B))
        waiting = asyncio.create_task(service.writer.run(SlowWrite(Key("run", "r"))))
        closing = asyncio.create_task(service.writer.close())
        await asyncio.sleep(0)
        store.gate.set()
        await closing
        assert (store.stored().length, store.stored().revision) == (2, 3)
        await asyncio.gather(under_way, waiting)


async def test_a_long_round_is_left_to_the_writers_thread(store):
    async with service_on(store) as service:
        await push(service, "run", *(A | {"rollout_id": name} for name in "abcd"))
        was_on_the_loop = await service.writer.run_all([SlowWrite(Key("run", name)) for name in "abcd"])
        assert was_on_the_loop[1:] == [False] * 3


@dataclass
class Visit(Operation):
    visited: list

    def apply(self, rollout):
        self.visited.append(self.key)
        return self.key


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_push_does_not_wait_for_a_request_of_many_rollouts(store, hangs_up):
    keys, visited = [Key("run", f"r{number}") for number in range(5000)], []
    async with service_on(store) as service:
        many = asyncio.create_task(service.writer.run_all([Visit(key, visited) for key in keys]))
        await asyncio.sleep(0)
        if hangs_up:
            many.cancel()
        await service.writer.run(Visit(Key("run", "pushed"), visited))
        assert visited.index(Key("run", "pushed")) <= 512
        if not hangs_up:
            assert await many == keys
    assert len(visited) == (257 if hangs_up else 5001)


class Linger(Visit):
    """Takes round after round until the push is through, as a long log does to load."""

    def apply(self, rollout):
        if not self.visited:
            raise NeedsWholeLog


async def test_a_push_gets_its_turn_among_more_slow_rollouts_than_a_round_holds(store):
    visited = []
    async with service_on(store) as service:
        slow = [service.writer.run(Linger(Key("run", f"r{number}"), visited)) for number in range(600)]
        *_, pushed = await asyncio.gather(*slow, service.writer.run(Visit(Key("run", "pushed"), visited)))
    assert visited == [pushed]
