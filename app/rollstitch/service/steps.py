"""The steps that open, fill, retire and delete a rollout. Each runs in the lane, on one rollout."""

import time

from rollstitch.errors import Conflict, Invalid, RollstitchError
from rollstitch.ledger.head import Head, overridden
from rollstitch.ledger.log import Note
from rollstitch.records.capture import BadRecord, Record
from rollstitch.records.replies import Opened
from rollstitch.records.requests import Opening, Retirement, stated_facts
from rollstitch.service.limits import Limits
from rollstitch.service.public import publish
from rollstitch.service.rollout import Rollout
from rollstitch.wire.arrays import LARGEST_ID


def open_rollout(opening: Opening, rollout: Rollout) -> Opened:
    head = rollout.head
    attempt = opening.attempt if opening.attempt != "next" else head.attempt + 1 if head else 0
    if attempt > LARGEST_ID:
        raise Conflict("wrong_attempt", "the rollout has no next attempt; delete it, and open it again")
    labels = stated_facts(opening)
    if head is None or attempt > head.attempt:
        labels = overridden(head.lasting_labels(), labels) if head else labels
        head = rollout.start(attempt)
    head.check_attempt(attempt)
    add_facts(rollout, head, head.facts_with(labels))
    return Opened(opening.rollout_id, head.attempt, head.state)


def add_facts(rollout: Rollout, head: Head, facts: dict[str, object]) -> None:
    if facts != head.facts:
        rollout.with_arrays()
        head.facts = facts
        head.version += head.state != "open"
        rollout.save_head()


def ingest(limits: Limits, records: list[Record], rollout: Rollout) -> list[bool | RollstitchError]:
    """For each record: True if it is new, False if it changes nothing, or why it is refused."""
    length = len(rollout.ledger.entries)
    outcomes: list[bool | RollstitchError] = []
    for record in records:
        head = rollout.head or rollout.start(record.attempt or 0)
        try:
            if record.attempt != head.attempt and record.attempt is not None:
                if isinstance(record, BadRecord):
                    raise Invalid(record.code, record.detail)
                head.check_attempt(record.attempt)
            limits.require_room(rollout.ledger, record)
            outcomes.append(rollout.ledger.admit(record))
        except RollstitchError as refusal:
            outcomes.append(refusal.with_traceback(None))
    if rollout.head and rollout.head.state == "open" and (now := time.time()) > rollout.head.last_active:
        rollout.head.touched = now
        rollout.save_head()
    if rollout.ledger.frozen and len(rollout.ledger.entries) > length:
        # A loss or a conflict has landed after the seal, so whoever holds the old version must not retire it.
        head, landed = rollout.existing(), rollout.ledger.entries[length:]
        head.version += 1
        rollout.save_head()
        # A rerun under the same ids conflicts at every call, and judging it again at each would be quadratic.
        if "conflicting_capture" not in head.mask_codes or any(
            isinstance(e, Note) and e.kind == "lost" for e in landed
        ):
            publish(rollout)
    return outcomes


def mark_damaged(snapshot_id: str | None, rollout: Rollout) -> None:
    """The public record says that the rollout is masked, so its trajectory must say so too."""
    head = rollout.head
    if head and head.state == "sealed" and head.snapshot_id == snapshot_id:
        head.damaged = rollout.ledger.corrupt = True
        publish(rollout)


def retire(consumed: Retirement, rollout: Rollout) -> bool:
    head = rollout.head
    if (
        head is None
        or head.state == "open"
        or (head.snapshot_id, head.version) != (consumed.snapshot_id, consumed.version)
    ):
        return False
    if head.state == "sealed":
        head.state, head.retired_at, head.excluded = "retired", time.time(), []
        rollout.replace_log(rollout.ledger.remnant())
    return True


def delete(opened_before: float, rollout: Rollout) -> bool:
    if rollout.head is None or (rollout.head.opened >= opened_before * 1e6 and not rollout.head.damaged):
        return False
    rollout.delete()
    return True


def expire(idle_since: float, rollout: Rollout) -> bool:
    if rollout.head is None or (rollout.head.last_active >= idle_since and not rollout.head.damaged):
        return False
    rollout.delete()
    return True
