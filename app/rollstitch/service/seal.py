"""A seal, from start to end: wait for the calls, take a snapshot, judge it in a worker, and commit the verdict.

The freeze is committed with the verdict, so a refusal leaves the rollout open. If a record slipped in meanwhile, the
rollout is frozen at once and judged again, so that no writer can keep a seal going round.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollstitch.assembly.exclusion import check_searchable
from rollstitch.assembly.verdict import is_waiting
from rollstitch.errors import RollstitchError, Unavailable
from rollstitch.records.requests import Facts, SealRequest, View
from rollstitch.service.budget import Share
from rollstitch.service.delivery import Delivery
from rollstitch.service.rollout import Rollout
from rollstitch.service.service import Service, in_worker, turn_to_reply
from rollstitch.service.snapshots import Look, Publish, Published, Snapshot
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key

_PAUSE_AN_ENTRY = 1e-5  # seconds between looks at a waiting rollout, each of which reads all of its entries
logger = logging.getLogger(__name__)


async def seal(service: Service, key: Key, request: SealRequest, share: Share) -> Delivery:
    check_searchable(request.exclude, service.judge.decode)
    look = Look(key, request, request, request.dry_run)
    if request.wait_seconds:
        async with aclosing(once_complete(service, [look], request.wait_seconds)) as ready:
            await anext(ready)
    return await deliver_one(service, look, share)


async def deliver_one(service: Service, look: Look, share: Share) -> Delivery:
    (result,) = await deliver(service, [look], share)
    if isinstance(result, RollstitchError):
        raise result
    return result


async def deliver(service: Service, looks: Sequence[Look], share: Share) -> list[Delivery | RollstitchError]:
    """Their sizes are added to the share."""
    async with turn_to_reply(service.workers, share):
        snapshots = await service.writer.run_all(looks)
        results = await asyncio.to_thread(service.judge.deliver, service.store, snapshots)
        share.add_reply(sum(each.size for each in results if isinstance(each, Delivery)))
    unpublished = {
        place: (snapshot, result, result.publish)
        for place, (snapshot, result) in enumerate(zip(snapshots, results, strict=True))
        if isinstance(snapshot, Snapshot) and isinstance(result, Delivery) and result.publish
    }
    landed = await publish(service, [each for _, _, each in unpublished.values()])
    again = {}
    for (place, (snapshot, delivery, _)), has_landed in zip(unpublished.items(), landed, strict=True):
        delivery.publish = None
        if has_landed:
            delivery.epoch = has_landed.epoch
        elif not snapshot.is_frozen:
            share.add_reply(-delivery.size)
            again[place] = replace(looks[place], epoch=snapshot.epoch, freezes=True)
    if again:
        for place, result in zip(again, await deliver(service, list(again.values()), share), strict=True):
            results[place] = result
    return results


async def republish(service: Service, key: Key) -> None:
    """For a sealed rollout whose verdict is stale. Whoever changes it meanwhile does the same."""
    (snapshot,) = await service.writer.run_all([Look(key, View())])
    if isinstance(snapshot, Snapshot) and snapshot.head.is_stale:
        await publish(service, [await in_worker(service.workers, service.judge.publication, snapshot)])


async def publish(service: Service, publications: list[Publish]) -> list[Published | None]:
    results = [each if isinstance(each, Published) else None for each in await service.writer.run_all(publications)]
    first_seals = []
    for publication, result in zip(publications, results, strict=True):
        if result and result.is_first:
            first_seals.append(publication.head)
        if result and result.new_codes:
            logger.info("masked", extra=publication.key._asdict() | {"codes": result.new_codes})
            for code in result.new_codes:
                service.meters.mask_reasons.labels(code).inc()
    service.meters.count_seals(first_seals)
    return results


class Awaited(NamedTuple):
    epoch: int
    log_length: int


@dataclass(slots=True)
class Await(Operation[Awaited | None]):
    """None once the look need wait no longer."""

    look: Look

    def apply(self, rollout: Rollout) -> Awaited | None:
        head, _ = self.look.checked(rollout)
        if head.state == "open" and is_waiting(rollout.ledger, self.look.facts or Facts()):
            return Awaited(rollout.epoch, rollout.log_length)
        return None


async def once_complete(service: Service, looks: Sequence[Look], seconds: float) -> AsyncGenerator[list[Look], None]:
    """Gives each look once its calls have arrived, once it would be refused, or at the deadline."""
    waiting, deadline = {look.key: look for look in looks}, time.monotonic() + seconds
    with service.watchers.watch(list(waiting)) as watch:
        while waiting and (remaining := deadline - time.monotonic()) > 0:
            checks = [Await(key, waiting[key]) for key in await watch.next_changes(remaining) if key in waiting]
            ready, entries = [], 0
            for check, result in zip(checks, await service.writer.run_all(checks, is_counted=False), strict=True):
                if isinstance(result, Awaited):
                    check.look.epoch, entries = result.epoch, entries + result.log_length
                else:
                    ready.append(waiting.pop(check.key))
            if ready:
                yield ready
            if waiting and service.is_stopping:  # sealing now would mask a rollout for a call that may yet arrive
                raise Unavailable("stopping", "the server is stopping; send this again")
            await asyncio.sleep(min(entries * _PAUSE_AN_ENTRY, remaining))
    if waiting:
        yield list(waiting.values())
