"""One rollout's records in memory: the replay of its log, and the rules for adding to it.

A resend changes nothing, other content under the same id is a conflict, and only the tokens that the tree lacks are
stored. What is admitted waits in ``unsaved`` until the caller has made it durable.
"""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from rollstitch.errors import Conflict, Invalid, RollstitchError
from rollstitch.ledger import log
from rollstitch.ledger.log import Call, Note, Receipt, Row
from rollstitch.ledger.tree import Buffer, Segment, TokenTree, digest_text, extend_digest
from rollstitch.records.capture import BadRecord, Capture, Event, Record
from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.wire.arrays import TOKEN_BYTES

_ENTRY_OVERHEAD = 700  # bytes of Python objects around each entry, for the cache's account
_SMALL_PAYLOAD = 8192  # bytes
_LONGEST_REASON = 1000
_KEPT_OF_AN_EVENT = ("finish_reason", "side_call", "created_at", "model", "metadata")
_IN_PAYLOAD = frozenset([*CARRIER_FIELDS, "routed_experts", "output_items"])


class Base(NamedTuple):
    id: str | None = None
    length: int | None = 0
    digest: str | None = None


class Ledger:
    def __init__(self) -> None:
        self.tree = TokenTree()
        self.calls: dict[str, Call] = {}  # in the tree
        self.unplaced: dict[str, list[Call]] = {}  # deltas whose base is absent or wrong
        self.notes: dict[str, dict[str, Note]] = {"begin": {}, "cancel": {}, "lost": {}, "conflict": {}}
        self.refusals: dict[tuple[str, str], Note] = {}  # by call id and the kind of record refused
        self.entries: list[Call | Note] = []
        self.unsaved: list[Row] = []
        self.frozen = False
        self.retired = False
        self.corrupt = False
        self.size = 0
        self._waiting: dict[str | None, list[Call]] = {}  # the unplaced, by the base that they wait for
        self._receipts: dict[str, Receipt] = {}  # all that is left of the calls once retired

    def replay(self, entries: Iterable[bytes]) -> None:
        for stored in entries:
            self.size += len(stored) + _ENTRY_OVERHEAD
            try:
                kind, *values = log.verified(stored)
            except log.Corrupt:
                self.corrupt = True
                self.entries.append(Note("corrupt", ""))
                continue
            self._apply(Call(*values) if kind == "capture" else Note(kind, *values))

    def admit(self, record: Record) -> bool:
        """True if the record is new, False if it changes nothing. Raises if it is refused."""
        if isinstance(record, Capture):
            return self._admit_capture(record)
        if isinstance(record, Event):
            return self._admit_event(record)
        self._remember_refusal(record)
        raise Invalid(record.code, record.detail)

    def captured(self, call_id: str) -> bool:
        return call_id in self.calls or call_id in self.unplaced or call_id in self._receipts

    def open_refusals(self) -> list[Note]:
        """The refused records that no valid one has replaced."""
        return [
            note
            for (call_id, kind), note in sorted(self.refusals.items())
            if not (self.captured(call_id) if kind == "capture" else call_id in self.notes[kind])
        ]

    def remnant(self) -> "Ledger":
        """A ledger without tokens that still tells a resend from a late writer."""
        remnant = Ledger()
        receipts = {call_id: self._receipt(call_id) for call_id in (*self.calls, *self.unplaced)}
        events = {kind: list(notes) for kind, notes in self.notes.items()}
        remnant._append(Note("retired", "", {"receipts": receipts, "events": events}))
        return remnant

    def _admit_event(self, event: Event) -> bool:
        call_id = event.model_call_id or ""
        if call_id in self.notes[event.kind] or (self.frozen and event.kind == "cancel"):
            return False
        if self.retired or (self.frozen and event.kind == "begin"):
            raise self._too_late()
        reason = event.reason and event.reason[:_LONGEST_REASON]
        fields = {"reason": reason} | {name: getattr(event, name) for name in _KEPT_OF_AN_EVENT}
        self._append(Note(event.kind, call_id, {name: value for name, value in fields.items() if value is not None}))
        return True

    def _remember_refusal(self, record: BadRecord) -> None:
        call_id = record.model_call_id or ""
        if not self.frozen and (call_id, record.kind) not in self.refusals:
            self._append(Note("refused", call_id, {"of": record.kind, "code": record.code, "detail": record.detail}))

    def _admit_capture(self, capture: Capture) -> bool:
        call_id, prompt = capture.model_call_id, capture.prompt_token_ids.tobytes()
        fields, carried, payload, content = log.split(capture)
        base, sent_as = _base_of(capture), None
        if base.id is not None:
            sent_as = xxh3_64_intdigest(prompt, xxh3_64_intdigest(f"{base.id} {base.length} {base.digest}".encode()))
        start = self._place_of(base)
        if start is not None and capture.prompt_length not in (None, start[1] + len(capture.prompt_token_ids)):
            start = None  # a Gym delta whose cum_len shows that this is not the parent it was cut from
        if self.captured(call_id) and self._is_resend(call_id, content, sent_as, self._digest(base, start, prompt)):
            return False
        # A new call is too late whatever its base, and asking for its full prompt would cost a request a call.
        may_help = not self.frozen or self.captured(call_id)
        if start is None and may_help and capture.prompt_base and capture.prompt_base.get("must_exist"):
            raise Conflict("base_unknown", f"prompt_base does not match a stored call {base.id}; send the full prompt")
        if self.frozen:
            raise self._too_late()

        # A stated null leaves no trace in the payload, and must come back as it was sent.
        fields |= {name: None for name in capture.model_fields_set & _IN_PAYLOAD if getattr(capture, name) is None}
        if capture.prompt_base:
            fields["prompt_base"] = [base.id, base.length]
        tail = prompt + capture.generation_token_ids.tobytes()
        if start is not None:
            segment, known = self.tree.follow(*start, tail)
            base, tail = Base(segment.owner(known) if known else None, known), tail[(known - start[1]) * TOKEN_BYTES :]
        generated = len(capture.generation_token_ids)
        call = Call(
            call_id, content, None, base.id, base.length, tail, generated, fields, carried, sent_as, base.digest
        )
        if capture.media and start is not None and base.id is not None:
            inherited = self.calls[base.id].fields.get("media") or []
            call.media_from_base = len(list(takewhile(bool, map(eq, inherited, capture.media))))
            fields["media"] = capture.media[call.media_from_base :]
        if len(payload) <= _SMALL_PAYLOAD:
            call.payload = payload
            self.size += len(payload)
        self._append(call, payload)
        return True

    def _is_resend(self, call_id: str, content: bytes, sent_as: int | None, prompt_digest: int | None) -> bool:
        """False where a missing base prevents the comparison: both are kept, and compared when it arrives."""
        first = self._receipt(call_id)
        if content == first.content:
            if sent_as in first.sent_as:
                return True
            if prompt_digest is None or first.prompt_digest is None:
                return False
            if prompt_digest == first.prompt_digest:
                return True
        if self.retired:
            raise self._too_late()
        if call_id not in self.notes["conflict"]:
            self._append(Note("conflict", call_id))
        raise Conflict(
            "conflicting_capture",
            "model_call_id is already stored with other content, so the rollout is masked; "
            "give each call its own id, and open a new attempt to run a rollout again",
        )

    def _receipt(self, call_id: str) -> Receipt:
        if self.retired:
            return self._receipts[call_id]
        call = self.calls.get(call_id)
        copies = ([call] if call else []) + self.unplaced.get(call_id, [])
        sent_as = [copy.sent_as for copy in copies if copy.sent_as is not None]
        if call is None:
            return Receipt(copies[0].content, None, None, 0, sent_as)
        return Receipt(call.content, call.prompt_digest, call.segment.digest(call.length), call.length, sent_as)

    def _digest(self, base: Base, start: tuple[Segment, int] | None, prompt: Buffer) -> int | None:
        """The digest of a full prompt, if anything tells it."""
        if start is not None:
            return extend_digest(start[0].digest(start[1]), prompt)
        if not self.retired:
            return None
        if base.digest is not None:
            is_hex = len(base.digest) == 16 and set(base.digest) <= set("0123456789abcdef")
            return extend_digest(int(base.digest, 16), prompt) if is_hex else None
        receipt = self._receipts.get(base.id or "")
        if receipt is None or receipt.sequence_digest is None or base.length not in (None, receipt.length):
            return None
        return extend_digest(receipt.sequence_digest, prompt)

    def _place_of(self, base: Base) -> tuple[Segment, int] | None:
        if base.id is None:
            return self.tree.root, 0
        call = self.calls.get(base.id)
        if call is None:
            return None
        length = call.length if base.length is None else base.length
        if length > call.length or (
            base.digest is not None and base.digest != digest_text(call.segment.digest(length))
        ):
            return None
        return call.segment.holding(length), length

    def _append(self, entry: Call | Note, payload: bytes | None = None) -> None:
        self._apply(entry)
        stored = log.checksummed(entry.to_entry())
        self.size += len(stored) + _ENTRY_OVERHEAD
        self.unsaved.append(Row(stored, payload))

    def _apply(self, entry: Call | Note) -> None:
        self.entries.append(entry)
        if isinstance(entry, Call):
            entry.index = len(self.entries) - 1
            self._place_with_dependants(entry)
        elif entry.kind == "refused":
            self.refusals[entry.id, entry.fields["of"]] = entry
        elif entry.kind == "retired":
            self.frozen = self.retired = True
            self._receipts = {call_id: Receipt(*values) for call_id, values in entry.fields["receipts"].items()}
            self.notes = {kind: dict.fromkeys(ids, entry) for kind, ids in entry.fields["events"].items()}
        else:
            self.notes[entry.kind][entry.id] = entry

    def _place_with_dependants(self, call: Call) -> None:
        if not self._place(call):
            self.unplaced.setdefault(call.id, []).append(call)
            self._waiting.setdefault(call.base, []).append(call)
            return
        arrived = [call.id] if self._waiting else []
        while arrived:
            for dependant in self._waiting.pop(arrived.pop(), ()):
                if self._place(dependant):
                    arrived.append(dependant.id)
                    self.unplaced[dependant.id].remove(dependant)
                    if not self.unplaced[dependant.id]:
                        del self.unplaced[dependant.id]

    def _place(self, call: Call) -> bool:
        start = self._place_of(Base(call.base, call.base_length, call.claimed_digest))
        if start is None:
            return False
        length = start[1] + len(call.tail) // TOKEN_BYTES
        if call.base_length is None and call.fields.get("cum_len") not in (None, length):
            return False
        call.base_length, call.length, call.prompt_length = start[1], length, length - call.generated
        if call.media_from_base:
            call.fields["media"] = (
                self.calls[call.base or ""].fields["media"][: call.media_from_base] + call.fields["media"]
            )
        first = self.calls.get(call.id)
        if first is None:
            call.segment = self.tree.insert(*start, call.tail, call.id)
            if call.prompt_digest is None:
                call.prompt_digest = call.segment.digest(call.prompt_length)
            self.calls[call.id] = call
        elif (first.segment, first.length) != self.tree.follow(*start, call.tail) or first.length != call.length:
            self.notes["conflict"].setdefault(call.id, Note("conflict", call.id))
        return True

    def _too_late(self) -> RollstitchError:
        state = "retired" if self.retired else "sealed"
        return Conflict(
            f"rollout_{state}",
            f"the rollout is {state}; seal with wait_seconds to let late calls in, or open a new attempt",
        )


def _base_of(capture: Capture) -> Base:
    if capture.prompt_is_delta:
        return Base(capture.parent_call_id, None)
    base: Any = capture.prompt_base
    return Base(base["model_call_id"], base["length"], base.get("digest")) if base else Base()
