"""What every operation shares: the store, its writer, the byte budget and the bounds on worker threads."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import ParamSpec, TypeVar

from anyio import CapacityLimiter

from rollstitch.errors import RollstitchError
from rollstitch.service.budget import Budget, Share
from rollstitch.service.delivery import Judge
from rollstitch.service.meters import Meters
from rollstitch.service.queue.local import LocalQueues
from rollstitch.service.settings import StoredSettings
from rollstitch.service.watching import Watchers
from rollstitch.service.writer import Writer
from rollstitch.store.protocol import Key, Store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
SIDE_WORKERS = 2
logger = logging.getLogger(__name__)


class Service:
    def __init__(self, store: Store, judge: Judge, workers: int, cache_bytes: int, buffer_bytes: int) -> None:
        self.store, self.judge, self.limits = store, judge, judge.limits
        self.watchers = Watchers(store)
        self.writer = Writer(store, cache_bytes, self._on_commit)
        self.queues = LocalQueues()
        self.settings = StoredSettings(store)
        self.budget = Budget(buffer_bytes)
        # Apart, so that no kind of work can keep another waiting.
        self.decoders, self.workers = CapacityLimiter(workers), CapacityLimiter(workers)
        self.side_workers = CapacityLimiter(SIDE_WORKERS)
        self.is_stopping = False
        self._probing: asyncio.Task[None] | None = None
        self.meters = meters = Meters()
        meters.queue_depth.labels("commit").set_function(lambda: self.writer.depth)
        meters.queue_depth.labels("workers").set_function(lambda: depth(self.decoders, self.workers, self.side_workers))
        meters.buffered_bytes.set_function(lambda: self.budget.held)

    def _on_commit(self, keys: list[Key]) -> None:
        self.watchers.wake(keys)
        for key in keys:
            if not key.rollout_id:
                self.queues.stir(key.run)

    async def probe(self) -> None:
        """Tries a write. Anyone may ask, so callers share the one that is under way."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(asyncio.to_thread(self.store.probe))
        await asyncio.shield(self._probing)

    def stop_waiting(self) -> None:
        self.is_stopping = True
        self.watchers.wake()


def depth(*limiters: CapacityLimiter) -> int:
    """Jobs waiting or running."""
    return sum([each.borrowed_tokens + each.statistics().tasks_waiting for each in limiters if each.borrowed_tokens])


async def in_worker(
    limiter: CapacityLimiter, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    async with limiter:
        return await in_thread(job, *args, **kwargs)


async def in_thread(job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """A thread cannot be stopped, so a request that is cancelled keeps its place and its bytes until the job ends."""
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, partial(job, *args, **kwargs)))


async def uninterrupted(work: Awaitable[Result]) -> Result:
    """A request that is cancelled meanwhile ends only once the work has."""
    running = asyncio.ensure_future(work)
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        await asyncio.wait([running])
        if (error := running.exception()) and not isinstance(error, RollstitchError):
            logger.error("a request failed after its caller had left", exc_info=error)
        raise
    return running.result()


@asynccontextmanager
async def turn_to_reply(limiter: CapacityLimiter, share: Share) -> AsyncIterator[None]:
    """A worker's place, taken when the budget has room. So no more replies than workers can overdraw it."""
    while True:
        await share.room()
        async with limiter:
            if share.has_room():
                yield
                return
