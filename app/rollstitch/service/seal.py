"""The steps that freeze a rollout and judge it. The verdict is committed with the freeze, so neither exists alone."""

import os
import time
from dataclasses import dataclass, replace
from typing import Any

from rollstitch.assembly.deliver import Identity
from rollstitch.assembly.exclusion import Decode, check_searchable, combined, excluded_calls
from rollstitch.assembly.verdict import Verdict, is_waiting, judge, refusal
from rollstitch.errors import Conflict, RollstitchError
from rollstitch.ledger.head import Head, overridden
from rollstitch.records.replies import PublicRecord
from rollstitch.records.requests import FIXED_FACTS, Exclude, Facts, Sealing, View, stated_facts
from rollstitch.records.trajectory import MaskReason
from rollstitch.service.limits import Limits
from rollstitch.service.public import details_of, note_verdict, public_record, publish
from rollstitch.service.rollout import Rollout
from rollstitch.service.steps import add_facts
from rollstitch.store.protocol import Key


@dataclass(slots=True)
class Snapshot:
    """A verdict, and where to read the payloads for its samples."""

    key: Key
    epoch: int
    identity: Identity
    verdict: Verdict
    is_first: bool = False  # this step froze the rollout
    is_published: bool = False  # the public record reports this verdict


@dataclass(frozen=True, slots=True)
class Wait:
    """A first seal's wait for calls."""

    deadline: float
    epoch: int = 0  # of the rollout that it has been waiting for, once there is one


@dataclass(frozen=True, slots=True)
class Sealer:
    limits: Limits
    default_exclude: Exclude | None
    decode: Decode | None

    def seal(self, facts: Facts, sealing: Sealing, wait: Wait, rollout: Rollout) -> Snapshot | Wait:
        head = rollout.head or Head(facts.attempt or 0, 0)
        head.check_attempt(facts.attempt)
        if rollout.head:
            rollout.with_arrays()
        if wait.epoch not in (0, rollout.epoch):  # these facts are not about whatever has the id now
            detail = "the rollout was reopened or deleted while this seal waited; seal the new one with its own facts"
            raise Conflict("wrong_attempt", detail)
        stated = stated_facts(facts)
        known = overridden(head.facts, stated) if sealing.dry_run else head.facts_with(stated)
        if head.state == "open" and time.monotonic() < wait.deadline and is_waiting(rollout.ledger, facts):
            return Wait(wait.deadline, rollout.epoch)
        if sealing.dry_run:
            return self._rehearse(rollout, head, known, head.view_for(sealing))
        if head.state != "open":
            view = head.view_for(sealing)
            head.note_sealed_keys(known)
            add_facts(rollout, head, known)
            return self.look(view, rollout)

        excluded = self._excluded(rollout, facts.exclude)
        verdict = self._judged(rollout, facts, sealing, excluded)
        head = rollout.head or rollout.start(head.attempt)
        head.note_sealed_keys(known)
        head.state, head.facts, head.excluded = "sealed", known, excluded
        head.snapshot_id, head.version, head.sealed_at = os.urandom(16).hex(), 1, time.time()
        head.mode, head.require = sealing.mode, sorted(set(sealing.require))
        rollout.ledger.frozen = True
        publish(rollout, verdict)
        return Snapshot(rollout.key, rollout.epoch, _identity(rollout, head), verdict, is_first=True, is_published=True)

    def seal_or_mask(self, facts: Facts, sealing: Sealing, wait: Wait, rollout: Rollout) -> Snapshot | Wait:
        """In a batch, a refusal is a masked trajectory, which keeps its place and its group."""
        try:
            return self.seal(facts, sealing, wait, rollout)
        except RollstitchError as error:
            head = rollout.head or Head(facts.attempt or 0, 0)
            identity = Identity(rollout.key.rollout_id, head.attempt, None, 0, stated_facts(facts) | head.facts)
            return Snapshot(rollout.key, 0, identity, refusal(sealing, MaskReason(error.code, [], error.detail)))

    def look(self, view: View, rollout: Rollout) -> Snapshot:
        head = rollout.with_arrays()
        if head.state == "open":
            detail = f"rollout {rollout.key.rollout_id} is not sealed; seal it, with dry_run to leave it open"
            raise Conflict("rollout_open", detail)
        view = head.view_for(view)
        if rollout.ledger.corrupt and "store_corrupt" not in head.mask_codes:
            publish(rollout)
        verdict = self._judged(rollout, Facts(**head.facts), view, head.excluded)
        is_published = (view.mode, sorted(set(view.require))) == (head.mode, head.require)
        return Snapshot(rollout.key, rollout.epoch, _identity(rollout, head), verdict, is_published=is_published)

    def preview(self, rollout: Rollout) -> PublicRecord | None:
        """The public record of a rollout that is still open; None if it no longer is."""
        head = replace(rollout.existing())
        if head.state != "open":
            return None
        verdict = judge(rollout.ledger, Facts(), head.view, self._excluded(rollout, None))
        note_verdict(head, verdict)
        return public_record(rollout.key, head, details_of(verdict, rollout.ledger))

    def check(self, facts: Facts) -> None:
        check_searchable(facts.exclude, self.decode)

    def _rehearse(self, rollout: Rollout, head: Head, facts: dict[str, Any], view: View) -> Snapshot:
        is_as_sealed = head.state != "open" and all(facts.get(name) == head.facts.get(name) for name in FIXED_FACTS)
        keeps_filter = head.state != "open" and facts.get("exclude") == head.facts.get("exclude")
        excluded = head.excluded if keeps_filter else self._excluded(rollout, facts.get("exclude"))
        # Other facts make another trajectory, which must not be able to retire the snapshot.
        snapshot_id, version = (head.snapshot_id, head.version) if is_as_sealed else (None, 0)
        identity = Identity(rollout.key.rollout_id, head.attempt, snapshot_id, version, facts)
        return Snapshot(rollout.key, rollout.epoch, identity, self._judged(rollout, Facts(**facts), view, excluded))

    def _judged(self, rollout: Rollout, facts: Facts, view: View, excluded: list[str]) -> Verdict:
        verdict = judge(rollout.ledger, facts, view, excluded)
        self.limits.require_deliverable(verdict)
        return verdict

    def _excluded(self, rollout: Rollout, exclude: Exclude | None) -> list[str]:
        if not exclude and not self.default_exclude:
            return []
        return excluded_calls(rollout.ledger.calls.values(), combined(self.default_exclude, exclude), self.decode)


def add_late_reason(epoch: int, late: MaskReason, rollout: Rollout) -> bool:
    """Keeps the public record true when building the samples masks a rollout that its verdict did not."""
    head = rollout.head
    if head is None or rollout.epoch != epoch or late.code in head.mask_codes:
        return False
    head.late_reasons.append(list(vars(late).values()))
    publish(rollout)
    return True


def _identity(rollout: Rollout, head: Head) -> Identity:
    return Identity(rollout.key.rollout_id, head.attempt, head.snapshot_id, head.version, head.facts)
