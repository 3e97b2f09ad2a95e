"""Takes a step out of a passing state. Any number of servers may do so at once, or go on after one that died."""

import asyncio
from dataclasses import dataclass

from rollstitch.ledger.group import Member, membership
from rollstitch.ledger.step import StepCard
from rollstitch.records.requests import Retirement
from rollstitch.service.lifecycle import Release, Retire, retire
from rollstitch.service.queue.cards import Cards
from rollstitch.service.queue.groups import reread_members
from rollstitch.service.rollout import Rollout
from rollstitch.service.seal import republish
from rollstitch.service.service import Service, uninterrupted
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key, queue_key


@dataclass(slots=True)
class Pin(Operation[bool]):
    """False if the rollout is no longer the member that the step picked."""

    step: StepCard
    member: Member
    reads_log = False

    def apply(self, rollout: Rollout) -> bool:
        if (head := rollout.head) is None:
            return False
        if head.ticket >= self.step.ticket:
            return head.ticket == self.step.ticket and head.step is not None
        if head.state != "sealed" or self.member not in membership(self.key.rollout_id, head).values():
            return False
        head.step, head.ticket = self.step.name, self.step.ticket
        rollout.save_head()
        return True


@dataclass(slots=True)
class Unpin(Operation[None]):
    step: StepCard
    member: Member
    reads_log = False

    def apply(self, rollout: Rollout) -> None:
        head = rollout.head
        if head and head.snapshot_id == self.member.snapshot_id and head.ticket <= self.step.ticket:
            head.step, head.ticket = None, self.step.ticket
            rollout.save_head()


async def settle(service: Service, run: str, cards: Cards, step: StepCard | None) -> StepCard | None:
    """Moves a step that ``cards`` has read until it is taken, or gone."""
    while step and step.is_unsettled:
        if not await uninterrupted(advance(service, run, cards, step)) or step.is_void:
            step = await asyncio.to_thread(cards.step, step.name)
    return step


async def advance(service: Service, run: str, cards: Cards, step: StepCard) -> bool:
    """One move, of a step that ``cards`` has read. False if another server has moved it meanwhile."""
    members = {Key(run, member.rollout_id): member for pick in step.picks for member in pick.members}
    if step.state == "picking":
        pinned = await service.writer.run_all([Pin(key, step, member) for key, member in members.items()])
        step.state = "taken" if all(each is True for each in pinned) else "requeuing"
        is_saved = await asyncio.to_thread(cards.save, [step])
        if is_saved and step.state == "taken":
            service.meters.count_step(step)
    elif step.state == "requeuing":
        await service.writer.run_all([Unpin(key, step, member) for key, member in members.items()])
        size = (await service.settings.of(run)).group_size
        is_saved = await asyncio.to_thread(_give_groups_back, cards, step, size)
        service.watchers.wake([queue_key(run)])
    else:
        await _retire_rollouts(service, run, cards, step)
        is_saved = await asyncio.to_thread(_mark_released, cards, step)
    return is_saved


def _give_groups_back(cards: Cards, step: StepCard, size: int | None) -> bool:
    groups = list(cards.groups(pick.group_id for pick in step.picks).values())
    for group in groups:
        group.step = group.cause = None
    reread_members(cards, groups, size)
    step.is_void = True
    return cards.save([step, *groups])


async def _retire_rollouts(service: Service, run: str, cards: Cards, step: StepCard) -> None:
    left = {
        member: Release(step.name, pick.cause is None and member.is_usable, pick.cause)
        for pick in step.picks
        for member in pick.members
    }
    groups = await asyncio.to_thread(cards.groups, [pick.group_id for pick in step.picks])
    left |= {member: Release(step.name, False, "surplus") for group in groups.values() for member in group.surplus}
    while left:  # again for each that a late record changes meanwhile
        heads = await asyncio.to_thread(cards.heads, [member.rollout_id for member in left])
        operations = {}
        for member, release in left.items():
            head, key = heads[member.rollout_id], Key(run, member.rollout_id)
            if head and head.state == "sealed" and head.snapshot_id == member.snapshot_id:
                if head.is_stale:
                    await republish(service, key)
                read = Retirement(rollout_id=key.rollout_id, snapshot_id=head.snapshot_id, version=head.version)
                operations[member] = Retire(key, read, release)
        retired = await retire(service, list(operations.values()))
        left = {member: left[member] for member, is_retired in zip(operations, retired, strict=True) if not is_retired}


def _mark_released(cards: Cards, step: StepCard) -> bool:
    groups = cards.groups(pick.group_id for pick in step.picks).values()
    for group in groups:
        group.is_released = True
    step.state, step.picks = "released", [pick._replace(members=[], advantages={}) for pick in step.picks]
    return cards.save([step, *groups])
