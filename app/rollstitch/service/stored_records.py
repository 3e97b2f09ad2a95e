"""Reads a rollout's records back, from a cursor that notices when the id has been reopened."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollstitch.errors import Invalid, shown
from rollstitch.ledger.export import capture_record, event_record
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call, Corrupt, Note, Payload
from rollstitch.records.requests import CaptureQuery
from rollstitch.service.limits import Limits
from rollstitch.service.rollout import Rollout

_CURSOR = re.compile(r"(\d{1,19})-(\d{1,9})", re.ASCII)
_PAYLOADS_AT_ONCE = 32


@dataclass(slots=True)
class Excerpt:
    rollout_id: str
    attempt: int
    epoch: int
    entries: list[tuple[Call | Note, int | None]]  # with how many prompt tokens a call's base stands for
    cursor: str
    restarted: bool  # the cursor was of an earlier log, so this starts from the beginning

    def records(self, read_payloads: Callable[[list[int]], list[bytes]]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self.entries), _PAYLOADS_AT_ONCE):
            block = self.entries[start : start + _PAYLOADS_AT_ONCE]
            payloads = iter(read_payloads([entry.index for entry, _ in block if isinstance(entry, Call)]))
            for entry, skipped in block:
                if isinstance(entry, Note):
                    yield event_record(self.rollout_id, self.attempt, entry)
                    continue
                try:
                    yield capture_record(self.rollout_id, entry, Payload.read(next(payloads)), skipped)
                except Corrupt:
                    yield event_record(self.rollout_id, self.attempt, Note("corrupt", entry.id))


def excerpt(limits: Limits, query: CaptureQuery, rollout: Rollout) -> Excerpt:
    head, ledger = rollout.with_arrays(), rollout.ledger
    epoch, start = _parse(query.after) if query.after else (rollout.epoch, 0)
    restarted = epoch != rollout.epoch
    wanted = None if query.call_ids is None else set(query.call_ids)
    unreplaced = set(map(id, ledger.open_refusals()))
    entries = [
        (entry, _skipped(entry, ledger, query) if isinstance(entry, Call) else None)
        for entry in ledger.entries[0 if restarted else start :]
        if (wanted is None or entry.id in wanted)
        and (isinstance(entry, Call) or entry.kind != "refused" or id(entry) in unreplaced)
    ]
    sizes = (entry.length - skipped for entry, skipped in entries if isinstance(entry, Call) and skipped is not None)
    limits.require_expandable(sizes, "fewer call_ids")
    cursor = f"{rollout.epoch}-{len(ledger.entries)}"
    return Excerpt(rollout.key.rollout_id, head.attempt, rollout.epoch, entries, cursor, restarted)


def _parse(cursor: str) -> tuple[int, int]:
    if parts := _CURSOR.fullmatch(cursor):
        return int(parts[1]), int(parts[2])
    raise Invalid("invalid_request", f"after is {shown(cursor)}; pass the X-Cursor header of an earlier reply")


def _skipped(call: Call, ledger: Ledger, query: CaptureQuery) -> int | None:
    if ledger.calls.get(call.id) is not call:
        return None
    if call.fields.get("prompt_is_delta"):
        return ledger.calls[call.fields["parent_call_id"]].length
    base = call.fields.get("prompt_base")
    return base[1] if base and query.prompts == "as_sent" else 0
