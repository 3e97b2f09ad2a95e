"""Opens, retires and deletes rollouts."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from msgspec import structs

from rollstitch.errors import Conflict, RollstitchError, Unavailable, error_for
from rollstitch.ledger.head import overridden
from rollstitch.ledger.ledger import NO_LOG, WHOLE_LOG, Ledger, Need
from rollstitch.records.replies import Opened
from rollstitch.records.requests import Opening, Retirement, Selection, stated_facts
from rollstitch.records.settings import RolloutSettings, RunSettings
from rollstitch.records.steps import DropCause
from rollstitch.service.attempts import earlier_with
from rollstitch.service.delivery import Delivery
from rollstitch.service.queries import pages, scan_for
from rollstitch.service.queue.listing import forget_steps
from rollstitch.service.rollout import Rollout
from rollstitch.service.service import Service, in_worker, uninterrupted
from rollstitch.service.snapshots import Publish, Snapshot
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key
from rollstitch.wire.arrays import LARGEST_ID

_CLOCK_SKEW = 60  # seconds, between servers that share a store
_AT_ONCE = 128  # rollouts
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Open(Operation[Opened]):
    opening: Opening

    def need(self) -> Need:
        return WHOLE_LOG if self.opening.attempt else NO_LOG  # to count what it discards

    def apply(self, rollout: Rollout) -> Opened:
        head, attempt, labels = rollout.head, self.opening.attempt, stated_facts(self.opening)
        if attempt == "next":
            attempt = head.attempt + 1 if head else 0
        if attempt > LARGEST_ID:
            raise Conflict("wrong_attempt", "the rollout has no next attempt; delete it, and open it again")
        own = self.opening.model_dump(include=set(RolloutSettings.model_fields), exclude_unset=True)
        own = head.settings | own if head else own
        settings = {name: value for name, value in own.items() if value is not None}
        if head and attempt > head.attempt:
            head.check_in_no_step("run the task again under a new rollout id and a new group_id")
        if head is None or attempt > head.attempt:
            labels = overridden(head.lasting_labels(), labels) if head else labels
            earlier = earlier_with(head, rollout.ledger) if head else []
            head = rollout.start(attempt)
            head.earlier = earlier
        head.check_attempt(attempt)
        rollout.add_facts(head.facts_with(labels))
        if settings != head.settings and head.state == "open":
            head.settings = settings
            rollout.save_head()
        return Opened(self.key.rollout_id, head.attempt, head.state)


class Release(NamedTuple):
    """What a step did with a rollout."""

    step: str
    trained: bool
    drop_cause: DropCause | Literal["surplus"] | None


@dataclass(slots=True)
class Retire(Operation[bool | Snapshot]):
    """Without a remnant, it gives a snapshot to make one from."""

    consumed: Retirement
    release: Release | None = None
    remnant: Ledger | None = None
    verdict: Publish | None = None  # in the view that was consumed, if the first seal had another

    def need(self) -> Need:
        return NO_LOG if self.remnant else WHOLE_LOG

    def apply(self, rollout: Rollout) -> bool | Snapshot:
        head, read = rollout.head, (self.consumed.snapshot_id, self.consumed.version)
        if head is None or head.state == "open" or head.is_stale or (head.snapshot_id, head.version) != read:
            return False
        if head.state == "sealed":
            if self.release is None:
                head.check_in_no_step("release the step, which retires it")
            if self.remnant is None:
                view, ledger = head.view_for(self.consumed.view, None), rollout.ledger.snapshot()
                return Snapshot(self.key, rollout.epoch, rollout.mark, head, ledger, view, False, True)
            if self.verdict:
                head = self.verdict.head.but(ticket=head.ticket)
                rollout.replace_head(head, self.verdict.record)
            if self.release:
                head.step, head.trained, head.drop_cause = self.release
            head.state, head.retired_at, head.excluded = "retired", time.time(), []
            rollout.replace_log(self.remnant.snapshot())
        return True


@dataclass(slots=True)
class Delete(Operation[bool]):
    opened_before: float = math.inf
    idle_since: float = math.inf
    despite_step: bool = False
    reads_log = False

    def apply(self, rollout: Rollout) -> bool:
        if (head := rollout.head) is None:
            return False
        if not head.damaged and (head.opened >= self.opened_before * 1e6 or head.last_active >= self.idle_since):
            return False
        if head.state != "retired" and not self.despite_step:
            head.check_in_no_step("release or requeue the step first")
        rollout.delete()
        return True


async def open_rollouts(service: Service, run: str, openings: Sequence[Opening]) -> list[Opened]:
    operations = [Open(Key(run, opening.rollout_id), opening) for opening in openings]
    results = await uninterrupted(service.writer.run_all(operations))  # "next" cannot be repeated to get the rest
    if any(opening.attempt for opening in openings):
        await tidy(service)
    _raise_first_refusal(operations, results)
    return [result for result in results if isinstance(result, Opened)]


def _raise_first_refusal(operations: Sequence[Operation[Any]], results: Sequence[object]) -> None:
    for operation, result in zip(operations, results, strict=True):
        if isinstance(result, RollstitchError):
            raise error_for(result.status, result.code, f"rollout {operation.key.rollout_id}: {result.detail}")


async def retire(service: Service, operations: Sequence[Retire]) -> list[bool]:
    retired = []
    for start in range(0, len(operations), _AT_ONCE):
        block = [replace(each) for each in operations[start : start + _AT_ONCE]]  # copies, to free their remnants
        snapshots = await service.writer.run_all(block)
        _raise_first_refusal(block, snapshots)
        await in_worker(service.workers, _add_remnants, service, block, snapshots)
        retired += [result is True for result in await service.writer.run_all(block)]
    await tidy(service)
    return retired


def _add_remnants(service: Service, block: list[Retire], snapshots: Sequence[object]) -> None:
    for operation, snapshot in zip(block, snapshots, strict=True):
        if isinstance(snapshot, Snapshot):
            operation.remnant = snapshot.ledger.remnant()
            operation.verdict = None if snapshot.is_first_view else _verdict_in_view(service, snapshot)


def _verdict_in_view(service: Service, snapshot: Snapshot) -> Publish | None:
    """As if the first seal had asked for this view. None if it cannot have been delivered."""
    view = snapshot.view
    head = snapshot.head.but(mode=view.mode, require=sorted(set(view.require)), train_models=view.train_models)
    head.mask_codes, head.late_reasons, head.is_stale = [], [], True
    (result,) = service.judge.deliver(service.store, [structs.replace(snapshot, head=head)])
    return result.publish if isinstance(result, Delivery) else None


async def delete_rollout(service: Service, key: Key) -> bool:
    is_deleted = await service.writer.run(Delete(key))
    await _clear_up(service, key.run)
    return is_deleted


async def delete_run(service: Service, run: str) -> int:
    await service.settings.change(run, {"group_size": None})  # so that no step is taken meanwhile
    deleted = await _delete_rollouts(service, run)
    await asyncio.to_thread(service.store.queues.clear, run)
    await service.settings.change(run, dict.fromkeys(RunSettings.model_fields))
    return deleted


async def _delete_rollouts(service: Service, run: str, idle_since: float = math.inf) -> int:
    """All, or else the idle ones that no step holds."""
    # Only what is there now, so that a writer which keeps opening rollouts cannot keep this going.
    until = min(time.time() + _CLOCK_SKEW, idle_since)
    found, deleted = pages(service.store, scan_for(run, Selection(until=until), _AT_ONCE)), 0
    while page := await in_worker(service.workers, next, found, None):
        operations = [Delete(Key(run, each.rollout_id), until, idle_since, idle_since == math.inf) for each in page]
        deleted += (await service.writer.run_all(operations)).count(True)
        await _clear_up(service, run)
    return deleted


async def _clear_up(service: Service, run: str) -> None:
    service.queues[run].has_deletions = True
    await tidy(service)


async def tidy(service: Service) -> None:
    """Frees the room of large logs in small steps, between which other commits pass."""
    with suppress(Unavailable):  # they are gone for every reader, and the next tidying frees them
        while await asyncio.to_thread(service.store.tidy):
            pass


async def expire_idle_rollouts(service: Service, seconds: float) -> None:
    while True:
        try:
            for run in await in_worker(service.workers, service.store.runs):
                await asyncio.to_thread(forget_steps, service.store, run, time.time() - seconds)
                if deleted := await _delete_rollouts(service, run, time.time() - seconds):
                    logger.info("expired", extra={"run": run, "rollouts": deleted})
        except RollstitchError as error:
            logger.warning("retention will try again", extra={"code": error.code})
        await asyncio.sleep(min(60, seconds / 4))
