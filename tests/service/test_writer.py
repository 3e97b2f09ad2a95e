"""The writer answers after the commit and no sooner, and keeps the event loop free while its store is slow."""

import asyncio
import threading
import time
from dataclasses import dataclass

import pytest

from rollstitch.errors import Unavailable
from rollstitch.service import writer
from rollstitch.service.rollout import Rollout
from rollstitch.service.writer import Operation
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Key, Seen
from tests.service.in_process import push, service_on
from tests.service.wire import A, B


class GatedStore:
    """The real store, whose commits wait while the gate is shut."""

    def __init__(self, store):
        self._store, self.gate, self.has_begun, self.failures = store, threading.Event(), threading.Event(), []
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def commit(self, changes):
        self.has_begun.set()
        assert self.gate.wait(30)
        if self.failures:
            raise self.failures.pop()
        return self._store.commit(changes)

    async def held(self, work):
        """Starts the work, and returns its task once its commit waits."""
        self.gate.clear()
        self.has_begun.clear()
        task = asyncio.create_task(work)
        assert await asyncio.to_thread(self.has_begun.wait, 30)
        return task

    def stored(self):
        return self.read({Key("run", "r"): Seen()}, 0)[0]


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
class Count(Operation):
    """Gives how many rollouts have been made so far."""

    made: list

    def apply(self, rollout):
        return len(self.made)


async def test_a_job_of_many_rollouts_is_taken_a_round_at_a_time(store, monkeypatch):
    made = []
    monkeypatch.setattr(writer, "Rollout", lambda key: made.append(key) or Rollout(key))
    async with service_on(store) as service:
        keys = [Key("run", f"r{number}") for number in range(5000)]
        counts = await service.writer.run_all([Count(key, made) for key in keys])
    assert made == keys
    assert max(count - place for place, count in enumerate(counts)) <= 512
