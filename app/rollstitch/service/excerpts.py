"""Reads a rollout's records back, from a cursor that notices when the id has been reopened."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollstitch.errors import Invalid, shown
from rollstitch.ledger.export import capture_record, event_record
from rollstitch.ledger.ledger import WHOLE_LOG, Ledger, Need, NeedsWholeLog
from rollstitch.ledger.log import Call, Note, Payload
from rollstitch.ledger.rows import Corrupt
from rollstitch.records.requests import CaptureQuery
from rollstitch.service.budget import Share
from rollstitch.service.limits import Limits
from rollstitch.service.payloads import PayloadReader
from rollstitch.service.rollout import Rollout
from rollstitch.service.service import Service, turn_to_reply
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key, Store

_CURSOR = re.compile(r"(\d{1,19})-(\d{1,9})", re.ASCII)
_PAYLOADS_AT_ONCE = 32


@dataclass(slots=True)
class Excerpt:
    key: Key
    attempt: int
    epoch: int
    entries: list[tuple[Call | Note, int | None]]  # with how many prompt tokens a call's base stands for
    cursor: str
    restarted: bool  # the cursor was of an earlier log, so this starts from the beginning
    size: int  # of the ledger, which it keeps in memory

    def records(self, store: Store) -> Iterator[dict[str, Any]]:
        rollout_id, reader = self.key.rollout_id, PayloadReader(store)
        for start in range(0, len(self.entries), _PAYLOADS_AT_ONCE):
            block = self.entries[start : start + _PAYLOADS_AT_ONCE]
            # One that carries arrays may be large, and is read alone.
            plain = [entry for entry, _ in block if isinstance(entry, Call) and not entry.carried]
            payloads = dict(zip(plain, reader.read(self.key, self.epoch, plain), strict=True))
            for entry, skipped in block:
                if isinstance(entry, Note):
                    yield event_record(rollout_id, self.attempt, entry)
                    continue
                try:
                    stored = payloads.pop(entry, None) or reader.read(self.key, self.epoch, [entry])[0]
                    yield capture_record(rollout_id, entry, Payload.read(stored), skipped)
                except Corrupt:
                    yield event_record(rollout_id, self.attempt, Note("corrupt", entry.id))


@dataclass(slots=True)
class TakeExcerpt(Operation[Excerpt]):
    query: CaptureQuery
    limits: Limits
    epoch: int | None = None  # and the place, of the query's cursor
    start: int = 0

    def need(self) -> Need:
        return Need(since=self.start) if self.query.prompts == "as_sent" else WHOLE_LOG

    def apply(self, rollout: Rollout) -> Excerpt:
        head, ledger, query = rollout.with_arrays(), rollout.ledger, self.query
        restarted = self.epoch not in (None, rollout.epoch)
        if ledger.start and (restarted or not all(_stands_alone(entry, ledger) for entry in ledger.since(self.start))):
            raise NeedsWholeLog
        wanted = None if query.call_ids is None else set(query.call_ids)
        unreplaced = set(map(id, ledger.open_refusals()))
        entries = [
            (entry, _skipped(entry, ledger, query) if isinstance(entry, Call) else None)
            for entry in ledger.since(0 if restarted else self.start)
            if (wanted is None or entry.id in wanted)
            and (entry.kind not in ("piece", "refused") or id(entry) in unreplaced)
        ]
        sizes = [
            entry.length - skipped for entry, skipped in entries if isinstance(entry, Call) and skipped is not None
        ]
        self.limits.require_expandable(sizes, "fewer call_ids")
        cursor = f"{rollout.epoch}-{ledger.length}"
        return Excerpt(self.key, head.attempt, rollout.epoch, entries, cursor, restarted, ledger.size)


async def take_excerpt(service: Service, key: Key, query: CaptureQuery, share: Share) -> Excerpt:
    cursor = _parse(query.after) if query.after else (None, 0)
    async with turn_to_reply(service.workers, share):
        excerpt = await service.writer.run(TakeExcerpt(key, query, service.limits, *cursor))
        share.add_reply(excerpt.size)
    return excerpt


def _parse(cursor: str) -> tuple[int, int]:
    if parts := _CURSOR.fullmatch(cursor):
        return int(parts[1]), int(parts[2])
    raise Invalid("invalid_request", f"after is {shown(cursor)}; pass the X-Cursor header of an earlier reply")


def _stands_alone(entry: Call | Note, window: Ledger) -> bool:
    """Whether it can be given as it was sent without the entries before it. Most deltas are stored just so."""
    if isinstance(entry, Note):
        return entry.kind != "refused"
    if window.calls.get(entry.id) is not entry or entry.media_from_base:
        return False
    if entry.fields.get("prompt_is_delta"):
        return bool(entry.base == entry.fields["parent_call_id"])
    _, sent_length = entry.fields.get("prompt_base") or (None, 0)
    return bool(entry.base_length == sent_length)


def _skipped(call: Call, ledger: Ledger, query: CaptureQuery) -> int | None:
    if ledger.calls.get(call.id) is not call:
        return None
    if call.fields.get("prompt_is_delta"):
        return call.base_length if ledger.start else ledger.calls[call.fields["parent_call_id"]].length
    base = call.fields.get("prompt_base")
    return base[1] if base and query.prompts == "as_sent" else 0
