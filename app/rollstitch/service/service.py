"""The service's operations. Each hands its steps to the lane, and its heavy work to the workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from rollstitch.errors import RollstitchError, Unavailable, error_for
from rollstitch.ledger.head import Head
from rollstitch.records.replies import Opened, PublicRecord, Run, Runs
from rollstitch.records.requests import (
    BatchRequest,
    CaptureQuery,
    Facts,
    Opening,
    Retirement,
    Sealing,
    SealRequest,
    Selection,
    View,
    stated_facts,
)
from rollstitch.records.trajectory import MaskReason
from rollstitch.service import steps
from rollstitch.service.catalog import pages, scan_for
from rollstitch.service.delivery import Delivery
from rollstitch.service.groups import Member, require_whole_groups
from rollstitch.service.intake import Intake
from rollstitch.service.lane import Lane
from rollstitch.service.meters import Meters
from rollstitch.service.public import public_record
from rollstitch.service.rollout import Rollout, not_found
from rollstitch.service.seal import Sealer, Snapshot, Wait, add_late_reason
from rollstitch.service.stored_records import Excerpt, excerpt
from rollstitch.service.workers import Workers
from rollstitch.store.protocol import Key, Store
from rollstitch.training.advantages import group_key

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_CLOCK_SKEW = 60  # seconds, between servers that share a store
_DELETED_AT_ONCE = 128
logger = logging.getLogger(__name__)


class Service:
    def __init__(self, store: Store, sealer: Sealer, workers: int, cache_bytes: int) -> None:
        self.store = store
        self.lane = Lane(store, cache_bytes)
        self.workers = Workers(workers)
        self.meters = Meters()
        self.sealer = sealer
        self.is_stopping = False
        self._loop = asyncio.get_running_loop()
        self.meters.queue_depth.labels("commit").set_function(lambda: self.lane.depth)
        self.meters.queue_depth.labels("workers").set_function(lambda: self.workers.depth)

    @property
    def delivery(self) -> Delivery:
        return Delivery(self.store, self._report_late_reason)

    async def open(self, run: str, openings: list[Opening]) -> list[Opened]:
        work = [(Key(run, opening.rollout_id), partial(steps.open_rollout, opening)) for opening in openings]
        opened = []
        for opening, result in zip(openings, await self.lane.run_all(work), strict=True):
            if isinstance(result, RollstitchError):
                raise error_for(result.status, result.code, f"rollout {opening.rollout_id}: {result.detail}")
            opened.append(result)
        return opened

    def intake(self, run: str, rollout_id: str | None) -> Intake:
        return Intake(self.lane, self.workers, self.meters, self.sealer.limits, run, rollout_id)

    async def seal(self, key: Key, request: SealRequest) -> Snapshot:
        (snapshot,) = await self._seal_all(self.sealer.seal, [(key, request)], request)
        return snapshot

    async def seal_batch(self, run: str, request: BatchRequest) -> list[Snapshot]:
        asked = [(Key(run, item.rollout_id), item) for item in request.rollouts]
        if request.group_size is not None or request.advantage is not None:
            await self._require_whole_groups(asked, request.group_size)
        return await self._seal_all(self.sealer.seal_or_mask, asked, request)

    async def look(self, key: Key, view: View) -> Snapshot:
        return await self.lane.run(key, partial(self.sealer.look, view))

    async def records(self, key: Key, query: CaptureQuery) -> tuple[Excerpt, Iterator[dict[str, Any]]]:
        found = await self.lane.run(key, partial(excerpt, self.sealer.limits, query))
        return found, found.records(partial(self.delivery.payloads, key, found.epoch))

    async def public_record(self, key: Key) -> PublicRecord:
        while found := await self.workers.run(self.store.record, key):
            head = Head.read(found.head)
            if head.state != "open":
                record = await self.workers.run(public_record, key, head, found.record)
                if head.state == "sealed" and record.mask_codes != head.mask_codes:  # it failed its checksum
                    await self.lane.run(key, partial(steps.mark_damaged, head.snapshot_id))
                return record
            if preview := await self.lane.run(key, self.sealer.preview):
                return preview
        raise not_found(key)

    async def retire(self, run: str, consumed: list[Retirement]) -> list[bool]:
        work = [(Key(run, each.rollout_id), partial(steps.retire, each)) for each in consumed]
        return [result is True for result in await self.lane.run_all(work)]

    async def delete(self, keys: list[Key], opened_before: float = math.inf) -> int:
        return (await self.lane.run_all([(key, partial(steps.delete, opened_before)) for key in keys])).count(True)

    async def delete_run(self, run: str) -> int:
        # Only what is there now, so that a writer which keeps opening rollouts cannot keep this going.
        until = time.time() + _CLOCK_SKEW
        return await self._sweep(run, until, partial(steps.delete, until))

    async def expire(self, run: str, idle_since: float) -> int:
        return await self._sweep(run, idle_since, partial(steps.expire, idle_since))

    async def _sweep(self, run: str, opened_before: float, step: Callable[[Rollout], bool]) -> int:
        found = pages(self.store, scan_for(run, Selection(until=opened_before), _DELETED_AT_ONCE))
        deleted = 0
        while page := await self.workers.run(next, found, None):
            deleted += (await self.lane.run_all([(Key(run, each.rollout_id), step) for each in page])).count(True)
        return deleted

    async def runs(self) -> Runs:
        counts = await self.workers.run(self.store.runs)
        return Runs(self.store.store_id, [Run(*each) for each in sorted(counts.items())])

    async def _seal_all(
        self, step: Callable[..., Snapshot | Wait], asked: Sequence[tuple[Key, Facts]], sealing: Sealing
    ) -> list[Snapshot]:
        for _, facts in asked:
            self.sealer.check(facts)
        deadline, pause = time.monotonic() + sealing.wait_seconds, _FIRST_PAUSE
        sealed: dict[Key, Snapshot] = {}
        waiting, waits = asked, dict.fromkeys([key for key, _ in asked], Wait(deadline))
        while True:
            results = await self.lane.run_all(
                [(key, partial(step, facts, sealing, waits[key])) for key, facts in waiting]
            )
            for (key, _), result in zip(waiting, results, strict=True):
                if isinstance(result, RollstitchError):
                    raise result
                if isinstance(result, Wait):
                    waits[key] = result
                else:
                    sealed[key] = result
            self._observe([each for each in results if isinstance(each, Snapshot) and each.is_first])
            if not (waiting := [each for each in waiting if each[0] not in sealed]):
                return [sealed[key] for key, _ in asked]
            if self.is_stopping:  # sealing now would mask the rollout for a call that may yet arrive
                raise Unavailable("stopping", "the server is stopping; send this again")
            # Polling, because the awaited call may land on another server.
            await asyncio.sleep(min(pause, max(deadline - time.monotonic(), 0)))
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _observe(self, first_seals: list[Snapshot]) -> None:
        self.meters.count_seals(snapshot.verdict for snapshot in first_seals)
        for snapshot in first_seals:
            if reasons := snapshot.verdict.reasons:
                logger.info("masked", extra=snapshot.key._asdict() | {"codes": [why.code for why in reasons]})

    async def _require_whole_groups(self, asked: Sequence[tuple[Key, Facts]], size: int | None) -> None:
        def member(facts: Facts, rollout: Rollout) -> Member:
            head = rollout.head or Head(0, 0)
            known = stated_facts(facts) | head.facts
            group = group_key(known.get("group_id"), known.get("task_id"))
            return Member(rollout.key.rollout_id, group, head.state == "retired")

        members = await self.lane.run_all([(key, partial(member, facts)) for key, facts in asked])
        require_whole_groups((each for each in members if isinstance(each, Member)), size)

    def _report_late_reason(self, snapshot: Snapshot, late: MaskReason) -> None:
        """Called from a worker thread, which waits so that the record is true before the answer is sent."""
        amendment = self.lane.run(snapshot.key, partial(add_late_reason, snapshot.epoch, late))
        if asyncio.run_coroutine_threadsafe(amendment, self._loop).result():
            self.meters.mask_reasons.labels(late.code).inc()
