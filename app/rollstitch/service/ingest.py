"""A push: its records are decoded and checked outside the writer, which then admits them."""

import logging
import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from msgspec import Struct, structs

from rollstitch.errors import Invalid, RollstitchError, Unavailable
from rollstitch.ledger.arrival import PIECE_BYTES, Admissible, Arrival
from rollstitch.ledger.head import Head
from rollstitch.ledger.ledger import Need, need_to_admit
from rollstitch.ledger.log import Call, Note
from rollstitch.records.capture import Annotation, BadRecord, Event
from rollstitch.records.replies import BeginReport, IngestReport, Rejection
from rollstitch.records.settings import CallSettings, RunSettings
from rollstitch.service.holding import admit_under, settings_of
from rollstitch.service.limits import Limits
from rollstitch.service.rollout import Rollout
from rollstitch.service.seal import report_masks, republish
from rollstitch.service.service import Service
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key

_RECORDS_AT_ONCE = 256  # so that one large push does not make a long round
_MASKS = {"lost": "call_lost", "conflict": "conflicting_capture"}
logger = logging.getLogger(__name__)


class Begun(NamedTuple):
    is_new: bool
    settings: CallSettings


Outcome = bool | Begun | RollstitchError  # True if the record is new, False if it changes nothing, or why it is refused


class Admitted(Struct):
    outcomes: list[Outcome]
    is_stale: bool  # the verdict of a sealed rollout has yet to catch up
    new_codes: list[str]  # for which a late record masks it


@dataclass(slots=True)
class Admit(Operation[Admitted]):
    records: list[Admissible]
    limits: Limits
    settings: RunSettings
    captured: Container[tuple[str | None, str | None]]  # the calls whose captures came along, as (rollout, call)
    epoch: int = 0  # of the log that holds their pieces, if they have any
    mostly_writes = True

    def need(self) -> Need:
        return Need.of_all([need_to_admit(record) for record in self.records])

    def apply(self, rollout: Rollout) -> Admitted:
        if self.epoch not in (0, rollout.epoch):
            raise Unavailable("store_contended", "the rollout was replaced while this was stored; send it again")
        known = len(rollout.ledger.entries)
        outcomes = [self._admit(record, rollout) for record in self.records]
        head = rollout.existing()
        known_codes = len(head.mask_codes)
        if head.state == "open" and (now := time.time()) > head.last_active:
            head.touched = now
            rollout.save_head()
        if head.state == "sealed" and (late := rollout.ledger.entries[known:]):
            head.version += 1  # whoever holds the old version must not retire it
            _note_late_entries(head, late)
            rollout.save_head()
        return Admitted(outcomes, head.is_stale, head.mask_codes[known_codes:])

    def _admit(self, record: Admissible, rollout: Rollout) -> Outcome:
        head = rollout.head or rollout.start(record.attempt or 0)
        try:
            if record.attempt != head.attempt and record.attempt is not None:
                if isinstance(record, BadRecord):
                    raise Invalid(record.code, record.detail)
                head.check_attempt(record.attempt)
            if head.step and isinstance(record, Annotation) and rollout.ledger.new_notes(record):
                head.check_in_no_step("annotate it before its group is ready")
            self.limits.require_room(rollout.ledger, record)
            if not (self.settings.model_fields_set or head.settings or head.spent):
                return rollout.ledger.admit(record)
            settings = self.settings.with_own(head.settings)
            # It comes with its capture, so today's version is no lower bound.
            if isinstance(record, Event) and (record.rollout_id, record.model_call_id) in self.captured:
                settings = settings.model_copy(update={"weight_version": None})
            is_new = admit_under(settings, rollout, record)
            if isinstance(record, Event) and record.kind == "begin":
                return Begun(is_new, settings_of(record.model_call_id or "", settings, rollout))
            return is_new
        except RollstitchError as refusal:
            return refusal.with_traceback(None)


def _note_late_entries(head: Head, late: list[Call | Note]) -> None:
    """It is judged again only if that can change the verdict. Doing so at every call would be quadratic."""
    for code in {_MASKS[note.kind] for note in late if note.kind in _MASKS}:
        head.is_stale |= code == "call_lost" or code not in head.mask_codes
        head.mask_codes = list(dict.fromkeys([*head.mask_codes, code]))
    if taught := [note.id for note in late if note.kind == "teacher_logprobs"]:
        head.is_stale |= head.awaited_call in taught or "annotation_mismatch" in head.mask_codes


@dataclass(slots=True)
class AddPiece(Operation[tuple[int, int] | None]):
    """Gives the log's epoch and the piece's place. None if the capture is not going to be stored."""

    arrival: Arrival
    piece: bytes

    def need(self) -> Need:
        return Need((self.arrival.model_call_id,))

    def apply(self, rollout: Rollout) -> tuple[int, int] | None:
        head, call_id = rollout.head or rollout.start(self.arrival.attempt), self.arrival.model_call_id
        is_settled = rollout.ledger.captured(call_id) and call_id not in rollout.ledger.unplaced
        if head.state != "open" or head.attempt != self.arrival.attempt or is_settled:
            return None
        return rollout.epoch, rollout.ledger.add_piece(call_id, self.piece)


class Ingest:
    """One request's records on their way into the store, with one report for them all."""

    def __init__(self, service: Service, run: str, report: IngestReport | None = None) -> None:
        self._service, self._run = service, run
        self._count = 0
        self._report = report or IngestReport()
        self._begun: list[CallSettings] = []

    @property
    def report(self) -> IngestReport:
        return BeginReport(**vars(self._report), settings=self._begun) if self._begun else self._report

    async def store(self, records: Sequence[Admissible]) -> None:
        """Returns once they are durable, or refused."""
        captured = {(each.rollout_id, each.model_call_id) for each in records if isinstance(each, Arrival)}
        for batch in _batches(records):
            epoch = 0
            if isinstance(large := batch[0], Arrival) and len(large.payload) > 1:
                batch[0], epoch = await self._with_pieces_stored(large)
            self._tally(batch, await self._admit(batch, captured, epoch))

    async def _with_pieces_stored(self, arrival: Arrival) -> tuple[Arrival, int]:
        """Each piece is a commit of its own, so that other pushes pass between them."""
        key, epoch, places = Key(self._run, arrival.rollout_id), 0, []
        for piece in arrival.payload:
            added = await self._service.writer.run(AddPiece(key, arrival, piece))
            if added is None or epoch not in (0, added[0]):
                return arrival, 0
            epoch = added[0]
            places.append(added[1])
        return structs.replace(arrival, pieces=places), epoch

    async def _admit(self, records: list[Admissible], captured: Container[Any], epoch: int) -> dict[int, Outcome]:
        places: dict[str, list[int]] = {}
        for place, record in enumerate(records):
            if record.rollout_id is not None:
                places.setdefault(record.rollout_id, []).append(place)
        limits, settings = self._service.limits, await self._service.settings.of(self._run)
        admits = [
            Admit(Key(self._run, rollout_id), [records[place] for place in own], limits, settings, captured, epoch)
            for rollout_id, own in places.items()
        ]
        outcomes: dict[int, Outcome] = {}
        for admit, result in zip(admits, await self._service.writer.run_all(admits), strict=True):
            assert isinstance(result, Admitted)  # a record's refusal is its outcome
            outcomes.update(zip(places[admit.key.rollout_id], result.outcomes, strict=True))
            if result.is_stale:
                report_masks(self._service, admit.key, result.new_codes)
                await republish(self._service, admit.key)
        return outcomes

    def _tally(self, records: list[Admissible], outcomes: dict[int, Outcome]) -> None:
        tally, tokens, meters = Counter[tuple[bool, str]](), 0, self._service.meters
        for place, record in enumerate(records):
            outcome = Invalid(record.code, record.detail) if isinstance(record, BadRecord) else outcomes[place]
            if isinstance(outcome, Begun):
                outcome, settings = outcome
                self._begun.append(replace(settings, index=self._count + place))
            if isinstance(outcome, RollstitchError):
                self._reject(self._count + place, record, outcome)
                name = outcome.code
            elif outcome:
                self._report.accepted += 1
                tokens += record.generated if isinstance(record, Arrival) else 0
                name = "accepted"
            else:
                self._report.duplicates += 1
                name = "duplicate"
            tally[type(record) in (Event, Annotation), name] += 1
        self._count += len(records)
        for (is_event, name), count in tally.items():
            (meters.events if is_event else meters.captures).labels(name).inc(count)
        meters.tokens_captured.inc(tokens)

    def _reject(self, index: int, record: Admissible, error: RollstitchError) -> None:
        status = 422 if isinstance(error, Invalid) else 409
        rejection = Rejection(index, record.rollout_id, record.model_call_id, error.code, status, error.detail)
        if not self._report.rejected and error.code != "base_unknown":
            logger.info("refused a record", extra={"run": self._run, "code": error.code, "detail": rejection.detail})
        self._report.rejected.append(rejection)


def _batches(records: Sequence[Admissible]) -> Iterator[list[Admissible]]:
    """A record whose payload is in pieces goes alone."""
    batch: list[Admissible] = []
    size = 0
    for record in records:
        own = len(record.tokens) + sum(map(len, record.payload)) if isinstance(record, Arrival) else 0
        if batch and (size + own > PIECE_BYTES or len(batch) == _RECORDS_AT_ONCE):
            yield batch
            batch, size = [], 0
        batch.append(record)
        size += own
    if batch:
        yield batch
