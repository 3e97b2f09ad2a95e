"""Turns snapshots into trajectories for the wire, within a bounded amount of memory. It runs in worker threads.

Every sample is built and checked before the first is sent, because one failure masks them all. Those that fit the
budget are kept; the others are built again, one at a time, as they are written.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollstitch.assembly.deliver import Masked, samples_of, trajectory_of
from rollstitch.assembly.response import with_response
from rollstitch.assembly.verdict import Verdict
from rollstitch.errors import Gone
from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.records.requests import Estimator
from rollstitch.records.trajectory import MaskReason, Sample, Trajectory
from rollstitch.service.groups import Member, require_whole_groups
from rollstitch.service.seal import Snapshot
from rollstitch.store.protocol import Key, LogPlaces, Seen, Store
from rollstitch.training.advantages import advantages, group_key
from rollstitch.wire.encoding import LazyList, LazyMap, field_by_field

KEPT_BYTES = 64 * 2**20
_WRITTEN_WHOLE_BYTES = 2 * 2**20
_READ_TOGETHER, _FEW_CALLS = 32, 64


@dataclass(slots=True)
class _Checked:
    snapshot: Snapshot
    trajectory: Trajectory
    size: int  # of the samples that it holds
    is_whole: bool


@dataclass(frozen=True, slots=True)
class Delivery:
    """For one request."""

    store: Store
    report_late_reason: Callable[[Snapshot, MaskReason], None]
    _read_ahead: dict[Key, tuple[LogPlaces, list[bytes | None]]] = field(default_factory=dict)

    def one(self, snapshot: Snapshot) -> Any:
        return self._for_the_wire(self._checked(snapshot, KEPT_BYTES))

    def batch(self, snapshots: Sequence[Snapshot], estimator: Estimator | None) -> Iterator[Any]:
        snapshots_read_ahead = self._reading_ahead(snapshots)
        if estimator is None:
            yield from (self._for_the_wire(self._checked_in_batch(each, KEPT_BYTES)) for each in snapshots_read_ahead)
            return
        # A masked rollout must stay out of its group's statistics, so all are checked before any is sent.
        batch, room = [], KEPT_BYTES
        for snapshot in snapshots_read_ahead:
            batch.append(checked := self._checked_in_batch(snapshot, room))
            room -= checked.size
        trajectories = [each.trajectory for each in batch]
        require_whole_groups(map(_member, trajectories), None)  # again, for one that was retired meanwhile
        found = advantages(trajectories, estimator, [_first_prompt(each.verdict) for each in snapshots])
        for checked, advantage in zip(batch, found, strict=True):
            checked.trajectory.advantage = advantage
            yield self._for_the_wire(checked)

    def payloads(self, key: Key, epoch: int, indexes: list[int]) -> list[bytes]:
        places = LogPlaces(key, epoch, indexes)
        ahead, found = self._read_ahead.pop(key, (None, []))
        if ahead != places:
            (found,) = self.store.payloads([places])
        if None in found:
            (current,) = self.store.read({key: Seen()})
            if current is None or current.epoch != epoch:
                raise Gone("rollout_retired", f"rollout {key.rollout_id} was retired or discarded while it was read")
        return [payload or b"" for payload in found]  # one that has vanished then fails its checksum

    def _reading_ahead(self, snapshots: Sequence[Snapshot]) -> Iterator[Snapshot]:
        """Reads the payloads of small rollouts together, since a trip to the store costs more than they do."""
        for start in range(0, len(snapshots), _READ_TOGETHER):
            block = snapshots[start : start + _READ_TOGETHER]
            unread = ((each, [call for call in each.verdict.training if call.payload is None]) for each in block)
            wanted = [
                LogPlaces(each.key, each.epoch, [call.index for call in calls])
                for each, calls in unread
                if 0 < len(calls) <= _FEW_CALLS and not any(call.carried for call in calls)
            ]
            for places, found in zip(wanted, self.store.payloads(wanted) if wanted else (), strict=True):
                self._read_ahead[places.key] = places, found
            yield from block

    def _samples(self, snapshot: Snapshot) -> Iterator[Sample]:
        return samples_of(snapshot.verdict, snapshot.identity, partial(self.payloads, snapshot.key, snapshot.epoch))

    def _checked_in_batch(self, snapshot: Snapshot, room: int) -> _Checked:
        try:
            return self._checked(snapshot, room)
        except Gone as gone:
            return _masked(snapshot, MaskReason(gone.code, [], gone.detail))

    def _checked(self, snapshot: Snapshot, room: int) -> _Checked:
        samples, size = [], 0
        try:
            for sample in self._samples(snapshot):
                size += _size_of(sample)
                samples.append(sample)
                if size > room:
                    samples.clear()
        except Masked as masked:
            if snapshot.is_published:
                self.report_late_reason(snapshot, masked.reason)
            return _masked(snapshot, masked.reason)
        trajectory = trajectory_of(snapshot.verdict, snapshot.identity, samples)
        return _Checked(snapshot, trajectory, size if size <= room else 0, is_whole=size <= room)

    def _for_the_wire(self, checked: _Checked) -> Any:
        trajectory, verdict = checked.trajectory, checked.snapshot.verdict
        if verdict.view.format == "samples":
            if checked.is_whole and checked.size < _WRITTEN_WHOLE_BYTES:
                return trajectory
            samples = trajectory.samples if checked.is_whole else self._samples(checked.snapshot)
            return LazyMap(trajectory.to_wire(), samples=LazyList(len(verdict.plans), map(_in_pieces, samples)))
        if not checked.is_whole:
            trajectory.samples = list(self._samples(checked.snapshot))
        return with_response(trajectory)


def _member(trajectory: Trajectory) -> Member:
    is_retired = any(why.code == "rollout_retired" for why in trajectory.mask_reasons)
    return Member(trajectory.rollout_id, group_key(trajectory.group_id, trajectory.task_id), is_retired)


def _first_prompt(verdict: Verdict) -> Hashable:
    if not verdict.plans:
        return None
    first = verdict.plans[0][0]
    return first.prompt_digest, first.prompt_length, *first.media


def _masked(snapshot: Snapshot, why: MaskReason) -> _Checked:
    return _Checked(snapshot, trajectory_of(snapshot.verdict.masked([why]), snapshot.identity, []), 0, is_whole=True)


def _in_pieces(sample: Sample) -> LazyMap:
    fields = field_by_field(sample)
    fields.update((name, field_by_field(fields[name])) for name in CARRIER_FIELDS if fields[name])
    return fields


def _size_of(sample: Sample) -> int:
    size = 9 * len(sample.token_ids)
    for carrier in (sample.top_logprobs, sample.sampling_mask):
        size += 0 if carrier is None else carrier.counts.nbytes + 2 * carrier.ids.nbytes
    return size if sample.routed_experts is None else size + sample.routed_experts.nbytes
