"""One rollout's records in memory: the replay of its log, and the rules for adding to it.

A resend changes nothing, other content under the same id is a conflict, and only the tokens that the tree lacks are
stored. What is admitted waits in ``unsaved`` until the caller has made it durable.

A *window* is a ledger that starts part of the way through its log. It admits a delta as the whole one would, once it
has recalled the earlier entries that name the delta and its base. So a push never costs a replay of the history.
"""

import sys
from collections.abc import Iterable, Sequence
from copy import copy

from msgspec import Struct

from rollstitch.errors import Conflict, Invalid, RollstitchError
from rollstitch.ledger import rows
from rollstitch.ledger.arrival import Admissible, Arrival, Base
from rollstitch.ledger.log import Call, LogRow, Note, Receipt, read_entry
from rollstitch.ledger.tree import Buffer, Segment, TokenTree, digest_text, extend_digest
from rollstitch.records.capture import ANNOTATED, EVENT_KINDS, Annotation, BadRecord, Event, bad_record
from rollstitch.records.media import shared_spans
from rollstitch.wire.arrays import FLOAT32, TOKEN_BYTES, as_float32

_ENTRY_OVERHEAD = 700  # bytes of Python objects around each entry, for the cache's account
_SMALL_PAYLOAD = 8192  # bytes
_LONGEST_REASON = 1000
_KEPT_OF_AN_EVENT = ("finish_reason", "side_call", "created_at", "model", "metadata", "sampling", "weight_version")


class NeedsWholeLog(Exception):
    """A window holds too little to decide."""


class Need(Struct, frozen=True):
    """The part of a log that something must see."""

    names: tuple[str, ...] = ()  # every entry that has one of these call ids
    since: int = sys.maxsize  # and every entry from this place on

    @staticmethod
    def of_all(needs: Sequence["Need"]) -> "Need":
        if len(needs) == 1:
            return needs[0]
        return Need(tuple(name for need in needs for name in need.names), min(need.since for need in needs))


WHOLE_LOG, NO_LOG = Need(since=0), Need()


def need_to_admit(record: Admissible) -> Need:
    if not isinstance(record, Arrival):
        return Need((record.model_call_id or "",))
    base = record.base
    # A prompt that is mostly spelt out costs about as much to read as the log does, and needs it to be stored once.
    is_spelt_out = base.length is not None and len(record.tokens) > base.length * TOKEN_BYTES
    if base.id is None or is_spelt_out or record.fields.get("media"):
        return WHOLE_LOG
    return Need((record.model_call_id, base.id))


class Ledger:
    def __init__(self, start: int = 0) -> None:
        self.start = start  # above 0 in a window
        self.length = start  # of the log, as far as it has been replayed or added to
        self.recalled: set[str] = set()
        self.tree = TokenTree()
        self.calls: dict[str, Call] = {}  # in the tree
        self.unplaced: dict[str, list[Call]] = {}  # deltas whose base is absent or wrong
        self.notes: dict[str, dict[str, Note]] = {kind: {} for kind in (*EVENT_KINDS, "conflict", *ANNOTATED)}
        self.refusals: dict[tuple[str, str], Note] = {}  # by call id and the kind of record refused
        self.entries: list[Call | Note] = []
        self.unsaved: list[LogRow] = []
        self.frozen = False
        self.retired = False
        self.corrupt = False
        self._size = 0
        self._waiting: dict[str | None, list[Call]] = {}  # the unplaced, by the base that they wait for
        self._receipts: dict[str, Receipt] = {}  # all that is left of the calls once retired

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return self._size + self.tree.memory

    def replay(self, entries: Iterable[bytes]) -> None:
        for stored in entries:
            self._add(read_entry(stored), len(stored))

    def recall(self, names: Iterable[str], entries: Iterable[tuple[int, bytes]]) -> None:
        """Takes, with its place, every entry that has one of these names."""
        self.recalled.update(names)
        for index, stored in entries:
            if index < self.start:
                self._size += len(stored) + _ENTRY_OVERHEAD
                self._apply(read_entry(stored))

    def since(self, place: int) -> list[Call | Note]:
        return self.entries[place - self.start :]

    def snapshot(self) -> "Ledger":
        """A copy that another thread may read. The tree is shared, since it only grows."""
        snapshot = copy(self)
        snapshot.unsaved = list(self.unsaved)
        snapshot.calls, snapshot.refusals = dict(self.calls), dict(self.refusals)
        snapshot.unplaced = {call_id: list(copies) for call_id, copies in self.unplaced.items()}
        snapshot.notes = {kind: dict(notes) for kind, notes in self.notes.items()}
        return snapshot

    def admit(self, record: Admissible) -> bool:
        """True if the record is new, False if it changes nothing. Raises if it is refused."""
        if isinstance(record, Arrival):
            return self._admit_capture(record)
        if isinstance(record, Event):
            return self._admit_event(record)
        if isinstance(record, Annotation):
            return self._admit_annotation(record)
        self._remember_refusal(record)
        raise Invalid(record.code, record.detail)

    def add_piece(self, call_id: str, piece: bytes) -> int:
        """Returns its place. It means nothing until a capture names it."""
        self._append(Note("piece", call_id), piece)
        return self.length - 1

    def captured(self, call_id: str) -> bool:
        return call_id in self.calls or call_id in self.unplaced or call_id in self._receipts

    def stored_call(self, call_id: str) -> Call | None:
        """Whether or not its base has arrived."""
        return self.calls.get(call_id) or next(iter(self.unplaced.get(call_id, ())), None)

    def open_refusals(self) -> list[Note]:
        """The refused records that no valid one has replaced."""
        return [note for (call_id, kind), note in sorted(self.refusals.items()) if not self._holds(call_id, kind)]

    def _holds(self, call_id: str, kind: str) -> bool:
        if kind == "capture":
            return self.captured(call_id)
        return any(call_id in self.notes[each] for each in (ANNOTATED if kind == "annotation" else [kind]))

    def new_notes(self, annotation: Annotation) -> list[Note]:
        """For its values that are not stored yet. Raises if one is stored as something else."""
        if self.retired:
            raise Conflict("rollout_retired", "the rollout is retired; annotate it before it is retired or taken")
        call_id, teacher = annotation.model_call_id, annotation.teacher_logprobs
        values = annotation.reward, None if teacher is None else as_float32(teacher).tobytes()
        notes = [Note(name, call_id, {name: v}) for name, v in zip(ANNOTATED, values, strict=True) if v is not None]
        new = [note for note in notes if self.notes[note.kind].get(call_id) != note]
        for note in new:
            if (stored := self.notes[note.kind].get(call_id)) and not self._fault_in(stored):
                detail = f"the call already has another value of {note.kind}, which stays; annotate each call once"
                raise Conflict("conflicting_annotation", detail)
        return new

    def _fault_in(self, annotated: Note) -> str | None:
        """None also while its call is not known."""
        call = self.stored_call(annotated.id)
        count = len(annotated.fields.get("teacher_logprobs", b"")) // FLOAT32.itemsize
        if call is None or annotated.kind != "teacher_logprobs" or count == call.generated:
            return None
        counts = f"{count} entries for {call.generated} generated tokens"
        return f"teacher_logprobs has {counts}; send one per generated token, and none for the prompt"

    def remnant(self) -> "Ledger":
        """A ledger without tokens that still tells a resend from a late writer."""
        remnant = Ledger()
        receipts = {call_id: rows.RECEIPT.row_of(self._receipt(call_id)) for call_id in (*self.calls, *self.unplaced)}
        events = {kind: list(notes) for kind, notes in self.notes.items() if kind not in ANNOTATED}
        remnant._append(Note("retired", "", {"receipts": receipts, "events": events}))
        return remnant

    def _admit_event(self, event: Event) -> bool:
        call_id = event.model_call_id or ""
        if call_id in self.notes[event.kind] or (self.frozen and event.kind == "cancel"):
            return False
        if self.frozen and event.kind == "begin" and self.captured(call_id):
            return False
        if self.retired or (self.frozen and event.kind == "begin"):
            raise self._too_late()
        reason = event.reason and event.reason[:_LONGEST_REASON]
        fields = {"reason": reason} | {name: getattr(event, name) for name in _KEPT_OF_AN_EVENT}
        self._append(Note(event.kind, call_id, {name: value for name, value in fields.items() if value is not None}))
        return True

    def _admit_annotation(self, annotation: Annotation) -> bool:
        notes = self.new_notes(annotation)
        if self.frozen and not self.captured(annotation.model_call_id):
            raise Conflict("call_not_found", "the rollout is sealed, and has no such call; check model_call_id")
        if fault := next(filter(None, map(self._fault_in, notes)), None):
            return self.admit(bad_record(annotation, "invalid_record", fault))
        for note in notes:
            self._append(note)
        return bool(notes)

    def _remember_refusal(self, record: BadRecord) -> None:
        call_id = record.model_call_id or ""
        for kind in record.annotated or [record.kind]:
            if not self.frozen and (call_id, kind) not in self.refusals:
                self._append(Note("refused", call_id, {"of": kind, "code": record.code, "detail": record.detail}))

    def _admit_capture(self, arrival: Arrival) -> bool:
        call_id, base = arrival.model_call_id, arrival.base
        if self.start and not self._holds_enough_for(arrival):
            raise NeedsWholeLog
        start = self._place_of(base)
        if start is not None and arrival.prompt_length not in (None, start[1] + len(arrival.prompt) // TOKEN_BYTES):
            start = None  # a Gym delta whose cum_len shows that this is not the parent it was cut from
        is_known = self.captured(call_id)
        if is_known and self._is_resend(arrival, self._digest(base, start, arrival.prompt)):
            return False
        # A new call is too late whatever its base, and asking for its full prompt would cost a request a call.
        if start is None and arrival.must_exist and (is_known or not self.frozen):
            raise Conflict("base_unknown", f"prompt_base does not match a stored call {base.id}; send the full prompt")
        if self.frozen:
            raise self._too_late()

        call = Call(
            id=call_id,
            content=arrival.content,
            prompt_digest=None,
            base=base.id,
            base_length=base.length,
            tail=arrival.tokens,
            generated=arrival.generated,
            fields=dict(arrival.fields),
            carried=arrival.carried,
            sent_as=arrival.sent_as,
            claimed_digest=base.digest,
            pieces=arrival.pieces,
        )
        if start is not None:
            self._shorten(call, *start)
        payload = None if arrival.pieces else b"".join(arrival.payload)
        if payload and len(payload) <= _SMALL_PAYLOAD:
            call.payload = payload
            self._size += len(payload)
        self._append(call, payload)
        return True

    def _holds_enough_for(self, arrival: Arrival) -> bool:
        base = arrival.base
        if arrival.model_call_id in self.unplaced or base.id in self.unplaced:
            return False
        return base.id not in self.calls or self._place_of(base) is not None

    def _shorten(self, call: Call, segment: Segment, length: int) -> None:
        """Leaves out the tokens and the media that the tree has, from its base's place on."""
        segment, known = self.tree.follow(segment, length, call.tail)
        call.base, call.base_length, call.claimed_digest = segment.owner(known) if known else None, known, None
        call.base_digest, call.tail = segment.digest(known), call.tail[(known - length) * TOKEN_BYTES :]
        if call.base is not None and (media := call.fields.get("media")):
            call.media_from_base = shared_spans(self.calls[call.base].fields.get("media") or [], media)
            call.fields["media"] = media[call.media_from_base :]

    def _is_resend(self, arrival: Arrival, prompt_digest: int | None) -> bool:
        """False where a missing base prevents the comparison: both are kept, and compared when it arrives."""
        first = self._receipt(call_id := arrival.model_call_id)
        if arrival.content == first.content:
            if arrival.sent_as in first.sent_as:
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
        segment = call.segment.holding(length)
        if length > call.length or 0 < segment.start >= length:  # the second is before a window's tokens begin
            return None
        if base.digest is not None and base.digest != digest_text(segment.digest(length)):
            return None
        return segment, length

    def _append(self, entry: Call | Note, payload: bytes | None = None) -> None:
        self._add(entry, 0)
        self.unsaved.append(row := LogRow(entry.stored(), payload))
        self._size += len(row.entry)

    def _add(self, entry: Call | Note, stored_bytes: int) -> None:
        if isinstance(entry, Call):
            entry.index = self.length
        self.entries.append(entry)
        self.length += 1
        self._size += stored_bytes + _ENTRY_OVERHEAD
        self._apply(entry)

    def _apply(self, entry: Call | Note) -> None:
        if isinstance(entry, Call):
            self._place_with_dependants(entry)
        elif entry.kind == "refused":
            self.refusals[entry.id, entry.fields["of"]] = entry
        elif entry.kind == "retired":
            self.frozen = self.retired = True
            receipts = entry.fields["receipts"]
            self._receipts = {call_id: Receipt(**rows.RECEIPT.named(row)) for call_id, row in receipts.items()}
            self.notes |= {kind: dict.fromkeys(ids, entry) for kind, ids in entry.fields["events"].items()}
        elif entry.kind == "corrupt":
            self.corrupt = True
        elif entry.kind != "piece":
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
        if self.start and call.id in self.calls:
            return False  # two copies can be compared only in the whole tree
        if start is None and self.start and call.base_length and call.base_digest is not None:
            start = self.tree.new_root(call.base_length, call.base_digest), call.base_length
        if start is None:
            return False
        length = start[1] + len(call.tail) // TOKEN_BYTES
        if call.base_length is None and call.fields.get("cum_len") not in (None, length):
            return False
        call.base_length, call.length, call.prompt_length = start[1], length, length - call.generated
        if call.task_prefix is None:
            call.task_prefix = call.base_length
            if (base := self.calls.get(call.base or "")) and base.fields.get("side_call"):
                call.task_prefix = min(call.base_length, base.task_prefix or 0)
        if call.media_from_base and not self.start:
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
