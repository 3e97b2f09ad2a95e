"""The writer owns every rollout in memory, and commits to the store in groups, one round at a time.

A round takes the operations that are waiting, brings their rollouts up to date, applies them in order, and commits
what they changed with one sync. No result is released before that. If another server got there first, that rollout's
operations are applied again in the next round, so an operation must change nothing but its rollout, and be brief.

A round begins on the event loop, and goes on in the writer's thread, which does all that may block or take long. A
brief write to a rollout in memory is applied before that, since two threads that both run Python hold each other up.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, ClassVar, Generic, TypeVar

from cachetools import LRUCache
from msgspec import Struct, field

from rollstitch.errors import RollstitchError, Unavailable, error_for
from rollstitch.ledger.ledger import NO_LOG, WHOLE_LOG, Need, NeedsWholeLog
from rollstitch.service.loading import load
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import Change, Key, Store, changed_keys

Result = TypeVar("Result")
_MOST_TRIES = 1000
_ROLLOUTS_A_ROUND = 512
_OPERATIONS_A_JOB = 256
_ON_LOOP_SECONDS = 0.005  # of each round
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Operation(ABC, Generic[Result]):
    key: Key
    mostly_writes: ClassVar[bool] = False
    reads_log: ClassVar[bool] = True

    def need(self) -> Need:
        return WHOLE_LOG if self.reads_log else NO_LOG

    @abstractmethod
    def apply(self, rollout: Rollout) -> Result:
        """A refusal is raised before anything is changed."""


class _Job(Struct):
    operations: Sequence[Operation[Any]]
    future: asyncio.Future[list[Any]]
    results: list[Any]
    unfinished: int
    is_counted: bool  # in the depth, past which requests are turned away


class _Turn(Struct):
    """One rollout's waiting operations, each as its job and its place there."""

    rollout: Rollout
    places: list[tuple[_Job, int]] = field(default_factory=list)
    needs_whole_log: bool = False  # whatever its operations say
    tries: int = 0
    skips_read: bool = False  # its commit is expected to prove that the rollout in memory was current

    def need(self) -> Need:
        if self.needs_whole_log:
            return WHOLE_LOG
        return Need.of_all([job.operations[place].need() for job, place in self.places])

    @property
    def is_brief(self) -> bool:
        """A call that others wait for places them all when it arrives, however many they are."""
        return self.skips_read and len(self.places) == 1 and not self.rollout.ledger.unplaced


_Changed = list[tuple[_Turn, Change]]


class Writer:
    def __init__(self, store: Store, cache_bytes: int, on_commit: Callable[[list[Key]], None]) -> None:
        self.depth = 0  # jobs waiting or running
        self._store, self._on_commit, self._loop = store, on_commit, asyncio.get_running_loop()
        # A rollout larger than the whole cache still stays while it is the only one in use.
        self._cache: LRUCache[Key, Rollout] = LRUCache(cache_bytes, lambda rollout: min(rollout.size, cache_bytes))
        self._waiting: deque[_Job] = deque()
        self._turns: dict[Key, _Turn] = {}
        self._finished: list[_Job] = []
        self._round_started: float | None = None
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._begun: SimpleQueue[tuple[list[_Turn], _Changed] | None] = SimpleQueue()
        self._thread = Thread(target=self._serve, name="writer", daemon=True)
        self._thread.start()

    async def run(self, operation: Operation[Result]) -> Result:
        (result,) = await self.run_all([operation])
        if isinstance(result, RollstitchError):
            raise result
        return result

    async def run_all(
        self, operations: Sequence[Operation[Result]], is_counted: bool = True
    ) -> list[Result | RollstitchError]:
        """Each one's result, or the refusal that it raised. A failure of the store is raised instead.

        Many are cut into jobs, so that pushes pass between them. What one job commits stays if a later one fails.
        """
        results: list[Result | RollstitchError] = []
        for start in range(0, len(operations), _OPERATIONS_A_JOB):
            for result in await self._submit(operations[start : start + _OPERATIONS_A_JOB], is_counted):
                if isinstance(result, RollstitchError) and result.status >= 500:
                    raise error_for(result.status, result.code, result.detail)
                results.append(result)
        return results

    def is_stuck(self, seconds: float) -> bool:
        started = self._round_started
        return not self._thread.is_alive() or (started is not None and time.monotonic() - started > seconds)

    async def close(self) -> None:
        """Finishes what is waiting."""
        while not self._is_idle.is_set():
            await self._is_idle.wait()
        self._begun.put(None)
        await asyncio.to_thread(self._thread.join)

    def _submit(self, operations: Sequence[Operation[Any]], is_counted: bool) -> asyncio.Future[list[Any]]:
        future = self._loop.create_future()
        self._waiting.append(_Job(operations, future, [None] * len(operations), len(operations), is_counted))
        self.depth += is_counted
        if self._is_idle.is_set():
            self._begin_round()
        return future

    def _begin_round(self) -> None:
        taken = 0
        while self._waiting and taken < _ROLLOUTS_A_ROUND:
            taken += len(self._waiting[0].operations)
            self._take(self._waiting.popleft())
        if not self._turns:
            self._is_idle.set()
            return
        self._is_idle.clear()
        self._round_started = started = time.monotonic()
        unapplied, changed = [], []
        for turn in [self._turns.pop(key) for key in list(islice(self._turns, _ROLLOUTS_A_ROUND))]:
            if not turn.is_brief or time.monotonic() - started > _ON_LOOP_SECONDS:
                unapplied.append(turn)
            elif change := self._apply(turn):
                changed.append((turn, change))
        self._begun.put((unapplied, changed))

    def _serve(self) -> None:
        for unapplied, changed in iter(self._begun.get, None):
            committed = self._commit(changed + self._load_and_apply(unapplied))
            del unapplied, changed  # or an idle writer would keep its last round's records
            self._loop.call_soon_threadsafe(self._end_round, committed)

    def _end_round(self, committed: list[Key]) -> None:
        finished, self._finished, self._round_started = self._finished, [], None
        for job in finished:
            self.depth -= job.is_counted
            if not job.future.done():
                job.future.set_result(job.results)
        self._loop.call_soon(self._begin_round)  # after those answers have gone out
        self._on_commit(committed)

    def _take(self, job: _Job) -> None:
        for place, operation in enumerate(job.operations):
            if (turn := self._turns.get(key := operation.key)) is None:
                rollout = self._cache.pop(key) if key in self._cache else Rollout(key)
                turn = self._turns[key] = _Turn(rollout, skips_read=rollout.is_ours)
            turn.places.append((job, place))
            turn.skips_read &= operation.mostly_writes

    def _load_and_apply(self, turns: list[_Turn]) -> _Changed:
        needs = {turn.rollout: turn.need() for turn in turns if not turn.skips_read}
        try:
            unready = load(self._store, needs) if needs else ()
        except Exception as error:
            self._fail(turns, error)
            return []
        changed = []
        for turn in turns:
            if turn.rollout in unready:
                self._turns[turn.rollout.key] = turn
            elif change := self._apply(turn):
                changed.append((turn, change))
        return changed

    def _apply(self, turn: _Turn) -> Change | None:
        """A turn that has no change to commit is dealt with here."""
        try:
            for job, place in turn.places:
                try:
                    job.results[place] = job.operations[place].apply(turn.rollout)
                except RollstitchError as refusal:
                    job.results[place] = refusal.with_traceback(None)
            if change := turn.rollout.take_change():
                return change
            if turn.skips_read:
                turn.skips_read, self._turns[turn.rollout.key] = False, turn
            else:
                self._succeed(turn)
        except NeedsWholeLog:
            turn.needs_whole_log = True
            self._retry(turn)
        except Exception as error:
            self._fail([turn], error)
        return None

    def _commit(self, changed: _Changed) -> list[Key]:
        """Returns the rollouts that it changed."""
        if not changed:
            return []
        changes = [change for _, change in changed]
        try:
            landed = self._store.commit(changes)
        except Exception as error:
            self._fail([turn for turn, _ in changed], error)
            return []
        for (turn, _), has_landed in zip(changed, landed, strict=True):
            if has_landed:
                self._succeed(turn)
            else:
                self._retry(turn)
        return changed_keys(changes)

    def _retry(self, turn: _Turn) -> None:
        turn.rollout, turn.tries, turn.skips_read = Rollout(turn.rollout.key), turn.tries + 1, False
        if turn.tries < _MOST_TRIES:
            self._turns[turn.rollout.key] = turn
        else:
            self._fail([turn], Unavailable("store_contended", "other servers keep changing this rollout; ask again"))

    def _succeed(self, turn: _Turn) -> None:
        if turn.rollout.head and turn.rollout.head.state != "retired":  # which is seldom asked for again
            self._cache[turn.rollout.key] = turn.rollout
        self._finish(turn)

    def _fail(self, turns: list[_Turn], error: Exception) -> None:
        """Their rollouts are dropped, so that the cache never holds what the store does not."""
        if isinstance(error, Unavailable):
            logger.warning("the store is unavailable", extra={"code": error.code, "detail": error.detail})
        else:
            logger.error("the writer failed", exc_info=error)
            error = RollstitchError("internal_error", "the server failed; its log has the cause")
        failure = error_for(error.status, error.code, error.detail)  # without the frames, which hold the round
        for turn in turns:
            for job, place in turn.places:
                job.results[place] = failure
            self._finish(turn)

    def _finish(self, turn: _Turn) -> None:
        for job, _ in turn.places:
            job.unfinished -= 1
            if not job.unfinished:
                self._finished.append(job)
