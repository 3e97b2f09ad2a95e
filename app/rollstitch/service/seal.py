"""A seal, from start to end: wait for the calls, take a snapshot, judge it in a worker, and commit the verdict.

The freeze is committed with the verdict, so a refusal leaves the rollout open. If a record slipped in meanwhile, the
rollout is frozen at once and judged again, so that no writer can keep a seal going round.
"""

import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from rollstitch.assembly.exclusion import check_searchable
from rollstitch.errors import Gone, RollstitchError
from rollstitch.ledger.head import Head
from rollstitch.records.requests import SealRequest, View, stated_facts
from rollstitch.service.budget import Share
from rollstitch.service.delivery import Delivery
from rollstitch.service.public import public_record, trajectory_without_samples
from rollstitch.service.rollout import not_found
from rollstitch.service.service import Service, in_thread, in_worker, turn_to_reply, uninterrupted
from rollstitch.service.snapshots import Look, Publish, Published, Snapshot
from rollstitch.service.waiting import once_complete
from rollstitch.store.protocol import Key, Store

logger = logging.getLogger(__name__)


async def seal(service: Service, key: Key, request: SealRequest, share: Share) -> Delivery:
    check_searchable(request.exclude, service.judge.decode)
    look = Look(key, request, request, request.dry_run, run_mode=(await service.settings.of(key.run)).mode)
    if request.wait_seconds:
        async with aclosing(once_complete(service, [look], request.wait_seconds)) as ready:
            await anext(ready)
    try:
        return await deliver_one(service, look, share)
    except Gone:
        if request.format != "none":
            raise
    return await in_worker(service.workers, _once_retired, service.store, key, request)


def _once_retired(store: Store, key: Key, request: SealRequest) -> Delivery:
    """A worker may finish, or say so again, after the trainer has released its group."""
    found = store.record(key)
    if found is None:
        raise not_found(key)
    head = Head.read(found.head)
    head.check_attempt(request.attempt)
    head.facts_with(stated_facts(request))
    return Delivery(trajectory_without_samples(public_record(key, head, found.record), head.view), request)


async def deliver_one(service: Service, look: Look, share: Share) -> Delivery:
    (result,) = await deliver(service, [look], share)
    if isinstance(result, RollstitchError):
        raise result
    return result


async def deliver(service: Service, looks: Sequence[Look], share: Share) -> list[Delivery | RollstitchError]:
    """Their sizes are added to the share."""
    async with turn_to_reply(service.workers, share):
        snapshots = await service.writer.run_all(looks)
        results = await in_thread(service.judge.deliver, service.store, snapshots)
        share.add_reply(sum(each.size for each in results if isinstance(each, Delivery)))
    unpublished = {place: each for place, each in enumerate(results) if isinstance(each, Delivery) and each.publish}
    landed = await publish(service, [delivery.publish for delivery in unpublished.values() if delivery.publish])
    again = {}
    for (place, delivery), published in zip(unpublished.items(), landed, strict=True):
        snapshot, delivery.publish = snapshots[place], None
        if published:
            delivery.epoch = published.epoch
        elif isinstance(snapshot, Snapshot) and not snapshot.is_frozen:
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
    """The commit lands even if the caller hangs up, so it is counted then too."""
    return await uninterrupted(_commit_and_count(service, publications)) if publications else []


async def _commit_and_count(service: Service, publications: list[Publish]) -> list[Published | None]:
    results = [each if isinstance(each, Published) else None for each in await service.writer.run_all(publications)]
    first_seals = []
    for publication, result in zip(publications, results, strict=True):
        if result and result.is_first:
            first_seals.append(publication.head)
        if result:
            report_masks(service, publication.key, result.new_codes)
    service.meters.count_seals(first_seals)
    return results


def report_masks(service: Service, key: Key, new_codes: list[str]) -> None:
    if new_codes:
        logger.info("masked", extra=key._asdict() | {"codes": new_codes})
    for code in new_codes:
        service.meters.mask_reasons.labels(code).inc()
