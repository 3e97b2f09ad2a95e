"""Seals many rollouts, a block at a time, so that a batch of any size takes bounded memory.

All are sealed and checked before the first is sent, since a masked rollout must stay out of its group's statistics.
Those that there is no room to keep are read again as they are sent.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from rollstitch.assembly.deliver import Identity, trajectory_of
from rollstitch.assembly.exclusion import check_searchable
from rollstitch.assembly.verdict import refusal
from rollstitch.errors import Invalid, RollstitchError
from rollstitch.ledger.head import Head
from rollstitch.records.requests import BatchRequest, Facts, stated_facts
from rollstitch.records.trajectory import MaskReason, Trajectory
from rollstitch.service.budget import Share
from rollstitch.service.delivery import KEPT_BYTES, Delivery
from rollstitch.service.rollout import Rollout
from rollstitch.service.seal import deliver
from rollstitch.service.service import Service
from rollstitch.service.snapshots import Look
from rollstitch.service.waiting import once_complete
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key
from rollstitch.training.advantages import Member, advantages, group_key, require_whole_groups

_FIRST_BLOCK, _LARGEST_BLOCK = 16, 256


@dataclass(slots=True)
class ReadHead(Operation[Head]):
    facts: Facts
    reads_log = False

    def apply(self, rollout: Rollout) -> Head:
        """With the facts that it lacks filled in from the caller's."""
        head = rollout.head or Head(self.facts.attempt or 0, 0)
        return head.but(facts=stated_facts(self.facts) | head.facts)


class Batch:
    """A refusal is a masked trajectory, which keeps its place and its group, unless it is of a kind in ``raises``."""

    def __init__(
        self, service: Service, looks: Sequence[Look], share: Share, raises: tuple[type[RollstitchError], ...] = ()
    ) -> None:
        self._service, self._looks, self._share, self._raises = service, looks, share, raises
        self.advantages: dict[str, float | None] = {}  # by rollout id
        self._kept: dict[Key, Delivery] = {}
        self._outlines: dict[Key, Delivery] = {}  # of the others that were sealed
        self._block = _FIRST_BLOCK

    async def blocks(self) -> AsyncGenerator[list[Delivery], None]:
        """In the order asked. Each is freed when the next is asked for."""
        start = 0
        while looks := self._looks[start : start + self._block]:
            start += len(looks)
            if dropped := [look for look in looks if look.key not in self._kept]:
                self._kept |= await self._deliver(dropped)
            block = [self._kept.pop(look.key) for look in looks]
            for look, delivery in zip(looks, block, strict=True):
                if not delivery.trajectory.mask_sample:  # a loss that landed since changes no other advantage
                    delivery.trajectory.advantage = self.advantages.get(look.key.rollout_id)
            yield block
            self._share.add_reply(-sum(delivery.size for delivery in block))
            block.clear()

    async def seal(self, looks: Sequence[Look]) -> None:
        start = 0
        while block := looks[start : start + self._block]:
            start += len(block)
            deliveries = await self._deliver(block)
            for look, delivery in zip(block, deliveries.values(), strict=True):
                look.epoch = delivery.epoch
                # One that was refused is always kept, since asking again might not be.
                if self._share.is_ample() or not delivery.size:
                    self._kept[look.key] = delivery
                else:
                    self._share.add_reply(-delivery.size)
                    outline = replace(delivery.trajectory, calls=[], breaks=[])
                    self._outlines[look.key] = Delivery(outline, delivery.view, first_prompt=delivery.first_prompt)

    def outline(self, key: Key) -> Delivery:
        """Of one that is sealed and not yet sent: at least what its advantage needs."""
        return self._kept.get(key) or self._outlines[key]

    async def _deliver(self, looks: Sequence[Look]) -> dict[Key, Delivery]:
        results = await deliver(self._service, looks, self._share)
        for look, result in zip(looks, results, strict=True):
            if isinstance(result, self._raises):
                raise type(result)(result.code, f"rollout {look.key.rollout_id}: {result.detail}")
        refused = [look for look, result in zip(looks, results, strict=True) if isinstance(result, RollstitchError)]
        heads = iter(await _heads(self._service, refused))
        deliveries = {
            look.key: _masked(look, next(heads), result) if isinstance(result, RollstitchError) else result
            for look, result in zip(looks, results, strict=True)
        }
        typical = sum(delivery.size for delivery in deliveries.values()) // len(deliveries)
        self._block = min(KEPT_BYTES // 2 // (typical + 1) + 1, _LARGEST_BLOCK)
        return deliveries


async def seal_all(service: Service, run: str, request: BatchRequest, share: Share) -> Batch:
    mode = (await service.settings.of(run)).mode
    looks = [
        Look(Key(run, item.rollout_id), request, item if request.seal else None, request.dry_run, run_mode=mode)
        for item in request.rollouts
    ]
    for item in request.rollouts:
        check_searchable(item.exclude, service.judge.decode)
    if request.group_size is not None or request.advantage is not None:
        require_whole_groups(map(_member, looks, await _heads(service, looks)), request.group_size)
    batch = Batch(service, looks, share)
    if request.wait_seconds:
        async with aclosing(once_complete(service, looks, request.wait_seconds)) as ready:
            async for complete in ready:
                await batch.seal(complete)
    elif request.seal or request.advantage is not None:
        await batch.seal(looks)
    if request.advantage is not None:
        outlines = [batch.outline(look.key) for look in looks]
        trajectories = [outline.trajectory for outline in outlines]
        _refuse_unsealed(trajectories)
        found = advantages(trajectories, request.advantage, [outline.first_prompt for outline in outlines])
        batch.advantages = {each.rollout_id: value for each, value in zip(trajectories, found, strict=True)}
    return batch


def _refuse_unsealed(trajectories: Sequence[Trajectory]) -> None:
    for trajectory in trajectories:
        if any(why.code in ("rollout_open", "rollout_not_found") for why in trajectory.mask_reasons):
            detail = "is not sealed, so its group's advantages would change later; read it once it is"
            raise Invalid("partial_group", f"rollout {trajectory.rollout_id} {detail}")


async def _heads(service: Service, looks: Sequence[Look]) -> list[Head]:
    heads = await service.writer.run_all([ReadHead(look.key, look.facts or Facts()) for look in looks])
    return [head for head in heads if isinstance(head, Head)]


def _masked(look: Look, head: Head, error: RollstitchError) -> Delivery:
    verdict = refusal(look.view, MaskReason(error.code, [], error.detail))
    return Delivery(trajectory_of(verdict, Identity(look.key.rollout_id, head.attempt, None, 0, head.facts)), look.view)


def _member(look: Look, head: Head) -> Member:
    group = group_key(head.facts.get("group_id"), head.facts.get("task_id"))
    return Member(look.key.rollout_id, group, head.state == "retired")
