"""Opens, retires and deletes rollouts."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rollstitch.errors import Conflict, RollstitchError, Unavailable, error_for
from rollstitch.ledger.head import overridden
from rollstitch.ledger.ledger import NO_LOG, WHOLE_LOG, Ledger, Need
from rollstitch.records.replies import Opened
from rollstitch.records.requests import Opening, Retirement, Selection, stated_facts
from rollstitch.records.settings import RolloutSettings
from rollstitch.service.queries import pages, scan_for
from rollstitch.service.rollout import Rollout
from rollstitch.service.service import Service, in_worker
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key
from rollstitch.wire.arrays import LARGEST_ID

_CLOCK_SKEW = 60  # seconds, between servers that share a store
_AT_ONCE = 128  # rollouts
logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Open(Operation[Opened]):
    opening: Opening
    reads_log = False

    def apply(self, rollout: Rollout) -> Opened:
        head, attempt, labels = rollout.head, self.opening.attempt, stated_facts(self.opening)
        if attempt == "next":
            attempt = head.attempt + 1 if head else 0
        if attempt > LARGEST_ID:
            raise Conflict("wrong_attempt", "the rollout has no next attempt; delete it, and open it again")
        own = self.opening.model_dump(include=set(RolloutSettings.model_fields), exclude_unset=True)
        own = head.settings | own if head else own
        settings = {name: value for name, value in own.items() if value is not None}
        if head is None or attempt > head.attempt:
            labels = overridden(head.lasting_labels(), labels) if head else labels
            head = rollout.start(attempt)
        head.check_attempt(attempt)
        rollout.add_facts(head.facts_with(labels))
        if settings != head.settings and head.state == "open":
            head.settings = settings
            rollout.save_head()
        return Opened(self.key.rollout_id, head.attempt, head.state)


@dataclass(slots=True)
class Retire(Operation[bool | Ledger]):
    """Without a remnant, it gives a snapshot of the ledger to make one from."""

    consumed: Retirement
    remnant: Ledger | None = None

    def need(self) -> Need:
        return NO_LOG if self.remnant else WHOLE_LOG

    def apply(self, rollout: Rollout) -> bool | Ledger:
        head, read = rollout.head, (self.consumed.snapshot_id, self.consumed.version)
        if head is None or head.state == "open" or head.is_stale or (head.snapshot_id, head.version) != read:
            return False
        if head.state == "sealed":
            if self.remnant is None:
                return rollout.ledger.snapshot()
            head.state, head.retired_at, head.excluded = "retired", time.time(), []
            rollout.replace_log(self.remnant.snapshot())
        return True


@dataclass(slots=True)
class Delete(Operation[bool]):
    opened_before: float = math.inf
    idle_since: float = math.inf
    reads_log = False

    def apply(self, rollout: Rollout) -> bool:
        if (head := rollout.head) is None:
            return False
        if not head.damaged and (head.opened >= self.opened_before * 1e6 or head.last_active >= self.idle_since):
            return False
        rollout.delete()
        return True


async def open_rollouts(service: Service, run: str, openings: Sequence[Opening]) -> list[Opened]:
    results = await service.writer.run_all([Open(Key(run, opening.rollout_id), opening) for opening in openings])
    if any(opening.attempt for opening in openings):
        await tidy(service)
    for opening, result in zip(openings, results, strict=True):
        if isinstance(result, RollstitchError):
            raise error_for(result.status, result.code, f"rollout {opening.rollout_id}: {result.detail}")
    return [result for result in results if isinstance(result, Opened)]


async def retire(service: Service, run: str, consumed: Sequence[Retirement]) -> list[bool]:
    retired = []
    for start in range(0, len(consumed), _AT_ONCE):
        block = [Retire(Key(run, each.rollout_id), each) for each in consumed[start : start + _AT_ONCE]]
        ledgers = await service.writer.run_all(block)
        await in_worker(service.workers, _add_remnants, block, ledgers)
        retired += [result is True for result in await service.writer.run_all(block)]
    await tidy(service)
    return retired


def _add_remnants(block: list[Retire], ledgers: Sequence[object]) -> None:
    for operation, ledger in zip(block, ledgers, strict=True):
        operation.remnant = ledger.remnant() if isinstance(ledger, Ledger) else None


async def delete(service: Service, operations: Sequence[Delete]) -> int:
    deleted = (await service.writer.run_all(operations)).count(True)
    await tidy(service)
    return deleted


async def delete_run(service: Service, run: str, idle_since: float = math.inf) -> int:
    # Only what is there now, so that a writer which keeps opening rollouts cannot keep this going.
    until = min(time.time() + _CLOCK_SKEW, idle_since)
    found, deleted = pages(service.store, scan_for(run, Selection(until=until), _AT_ONCE)), 0
    while page := await in_worker(service.workers, next, found, None):
        deleted += await delete(service, [Delete(Key(run, each.rollout_id), until, idle_since) for each in page])
    return deleted


async def tidy(service: Service) -> None:
    """Frees the room of large logs in small steps, between which other commits pass."""
    with suppress(Unavailable):  # they are gone for every reader, and the next tidying frees them
        while await asyncio.to_thread(service.store.tidy):
            pass


async def expire_idle_rollouts(service: Service, seconds: float) -> None:
    while True:
        try:
            for run in await in_worker(service.workers, service.store.runs):
                if deleted := await delete_run(service, run, time.time() - seconds):
                    logger.info("expired", extra={"run": run, "rollouts": deleted})
        except RollstitchError as error:
            logger.warning("retention will try again", extra={"code": error.code})
        await asyncio.sleep(min(60, seconds / 4))
