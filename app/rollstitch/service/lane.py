"""Group commit. Every step that touches a rollout passes through the lane, which gives it that rollout to itself.

A round takes all the steps that are waiting, brings their rollouts up to date, runs them in order, and commits what
they changed in one batch. No result is released before that. If another server got there first, the steps of that
rollout run again, so a step must change nothing but its rollout.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from rollstitch.errors import RollstitchError, Unavailable
from rollstitch.service.cache import RolloutCache
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import Change, Key, Store

Result = TypeVar("Result")
Step = Callable[[Rollout], Result]
Steps = Sequence[tuple[Key, Step[Result]]]
_Job = Steps[Any] | Callable[[], Steps[Any]]
_Slots = dict[Key, list[tuple[int, Step[Any]]]]

ROUNDS_AT_ONCE = 2  # one computes while the other waits for its sync
_MOST_TRIES = 100
_MOST_ROLLOUTS_AT_ONCE = 512  # bounds what a round holds beside the cache
logger = logging.getLogger(__name__)


class Lane:
    def __init__(self, store: Store, cache_bytes: int) -> None:
        self._store = store
        self._cache = RolloutCache(cache_bytes)
        self._computing = threading.Lock()  # two threads that both compute only fight over the interpreter
        self._waiting: list[tuple[_Job, asyncio.Future[list[Any]]]] = []
        self._drains: set[asyncio.Task[None]] = set()
        self.depth = 0  # jobs waiting or running

    async def run(self, key: Key, step: Step[Result]) -> Result:
        (result,) = await self.run_all([(key, step)])
        if isinstance(result, RollstitchError):
            raise result
        return result

    async def run_all(self, steps: Steps[Result] | Callable[[], Steps[Result]]) -> list[Result | RollstitchError]:
        """Each step's result, or the refusal that it raised. A failure of the store is raised instead.

        Steps may be given as a function that makes them. Brief work is cheaper done here than in a second thread,
        which would fight this one for the interpreter at every call into the store.
        """
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((steps, future))
        self.depth += 1
        # A drain that has yet to start takes this job too.
        if len(self._waiting) == 1 and len(self._drains) < ROUNDS_AT_ONCE:
            self._drains.add(asyncio.create_task(self._drain()))
        results: list[Result | RollstitchError] = await future
        for result in results:
            if isinstance(result, RollstitchError) and result.status >= 500:
                raise result
        return results

    async def drained(self) -> None:
        await asyncio.gather(*self._drains)

    async def _drain(self) -> None:
        try:
            while self._waiting:
                jobs, self._waiting = self._waiting, []
                results = await asyncio.to_thread(self._run_jobs, [job for job, _ in jobs])
                self.depth -= len(jobs)
                for (_, future), own in zip(jobs, results, strict=True):
                    if not future.done():
                        future.set_result(own)
        finally:
            self._drains -= {asyncio.current_task()}

    def _run_jobs(self, jobs: list[_Job]) -> list[list[Any]]:
        with self._computing:
            made = [_steps_of(job) for job in jobs]
        results = iter(
            self._round([step for steps in made if not isinstance(steps, RollstitchError) for step in steps])
        )
        return [[steps] if isinstance(steps, RollstitchError) else list(islice(results, len(steps))) for steps in made]

    def _round(self, steps: Steps[Any]) -> list[Any]:
        results: list[Any] = [None] * len(steps)
        by_rollout: _Slots = {}
        for slot, (key, step) in enumerate(steps):
            by_rollout.setdefault(key, []).append((slot, step))
        keys = list(by_rollout)
        for start in range(0, len(keys), _MOST_ROLLOUTS_AT_ONCE):
            pending = {key: by_rollout[key] for key in keys[start : start + _MOST_ROLLOUTS_AT_ONCE]}
            try:
                for _ in range(_MOST_TRIES):
                    if not (pending := self._try(pending, results)):
                        break
                else:
                    raise Unavailable("store_contended", "other servers keep changing this rollout; send this again")
            except Exception as error:
                _fail(pending.values(), error, results)
        return results

    def _try(self, pending: _Slots, results: list[Any]) -> _Slots:
        """Returns the steps that must run again."""
        rollouts, saved = self._cache.borrow(pending), []
        try:
            with self._computing:
                sound, changes = self._run_steps(rollouts, pending, results)
            unsaved = {change.key: pending[change.key] for change in changes}
            try:
                applied = self._store.commit(changes) if changes else []
                unsaved = stale = dict(each for each, ok in zip(unsaved.items(), applied, strict=True) if not ok)
            except Unavailable as error:  # what only read is still answered, as on a full disk
                _fail(unsaved.values(), error, results)
                stale = {}
            saved += [rollout for rollout in sound if rollout.key not in unsaved]
            return stale
        finally:
            self._cache.give_back(pending, saved)

    def _run_steps(
        self, rollouts: list[Rollout], pending: _Slots, results: list[Any]
    ) -> tuple[list[Rollout], list[Change]]:
        stored = self._store.read({rollout.key: rollout.seen for rollout in rollouts})
        sound, changes = [], []
        for rollout, current in zip(rollouts, stored, strict=True):
            try:
                rollout.catch_up(current)
                for slot, step in pending[rollout.key]:
                    results[slot] = _attempt(step, rollout)
                if change := rollout.take_change():
                    changes.append(change)
                sound.append(rollout)
            except Exception as error:
                _fail([pending[rollout.key]], error, results)
        return sound, changes


def _fail(failed: Iterable[list[tuple[int, Step[Any]]]], error: Exception, results: list[Any]) -> None:
    failure = _as_failure(error)
    for slots in failed:
        for slot, _ in slots:
            results[slot] = failure


def _steps_of(job: _Job) -> Steps[Any] | RollstitchError:
    try:
        return job() if callable(job) else job
    except Exception as error:
        return _as_failure(error)


def _attempt(step: Step[Result], rollout: Rollout) -> Result | RollstitchError:
    try:
        return step(rollout)
    except RollstitchError as refusal:
        return refusal.with_traceback(None)


def _as_failure(error: Exception) -> RollstitchError:
    if isinstance(error, Unavailable):
        logger.warning("the store is unavailable", extra={"code": error.code, "detail": error.detail})
        return error
    logger.error("a step failed", exc_info=error)
    return RollstitchError("internal_error", "the server failed; its log has the cause")
