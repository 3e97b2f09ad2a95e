"""One request's records on their way into the store, in batches, with one report for them all."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from rollstitch.errors import Invalid, RollstitchError
from rollstitch.records.capture import BadRecord, Capture, Event, Record, bad_record, read_record
from rollstitch.records.replies import IngestReport, Rejection
from rollstitch.service import steps
from rollstitch.service.lane import Lane, Steps
from rollstitch.service.limits import Limits
from rollstitch.service.meters import Meters
from rollstitch.service.workers import Workers
from rollstitch.store.protocol import Key
from rollstitch.wire.framing import Framer

_DECODED_IN_THE_LANE = 2**20  # bytes; more would hold up other requests' commits
_FRAMED_AT_ONCE = 2**17  # bytes, so that a stream of rubbish is given up before it is all decoded
_MOST_REJECTIONS = 10_000
logger = logging.getLogger(__name__)


class Intake:
    def __init__(
        self, lane: Lane, workers: Workers, meters: Meters, limits: Limits, run: str, rollout_id: str | None
    ) -> None:
        self._lane, self._workers, self._meters, self._limits = lane, workers, meters, limits
        self._run, self._rollout_id = run, rollout_id
        self._bytes = 0
        self._records: list[Record] = []  # of the batch under way
        self._places: dict[str, list[int]] = {}  # of each rollout's records in it
        self.count = 0
        self.report = IngestReport()
        self.status = 200
        self.has_given_up = False

    async def take(self, framer: Framer, data: bytes, last: bool) -> None:
        """Returns once the records that ``data`` completes are durable, or refused."""

        def values() -> Iterator[object]:
            for at in range(0, len(data) or 1, _FRAMED_AT_ONCE):
                yield from framer.feed(data[at : at + _FRAMED_AT_ONCE], last and at + _FRAMED_AT_ONCE >= len(data))

        self._bytes += len(data)
        await self.store(values, is_large=self._bytes > _DECODED_IN_THE_LANE)

    async def store(self, decode: Callable[[], Iterable[object]], is_large: bool) -> None:
        prepare = partial(self._prepare, decode)
        results = await self._lane.run_all(await self._workers.run(prepare) if is_large else prepare)
        outcomes: dict[int, bool | RollstitchError] = {}
        for places, own in zip(self._places.values(), results, strict=True):
            outcomes.update(zip(places, own if isinstance(own, list) else [own] * len(places), strict=True))
        self._tally(self._records, outcomes)
        self.count += len(self._records)

    def _prepare(self, decode: Callable[[], Iterable[object]]) -> Steps[list[bool | RollstitchError]]:
        records = self._records = list(self._read_all(decode()))
        self._places = {}
        for place, record in enumerate(records):
            if record.rollout_id is not None:
                self._places.setdefault(record.rollout_id, []).append(place)
        return [
            (Key(self._run, rollout_id), partial(steps.ingest, self._limits, [records[place] for place in places]))
            for rollout_id, places in self._places.items()
        ]

    def _read_all(self, values: Iterable[object]) -> Iterator[Record]:
        rejections = len(self.report.rejected)
        for value in values:
            if rejections >= _MOST_REJECTIONS:
                self.has_given_up = True
                detail = (
                    f"{rejections} records were refused, so this one and the rest were not read; fix those, and resend"
                )
                yield BadRecord("too_many_rejections", detail)
                return
            yield (record := self._read_one(value))
            rejections += isinstance(record, BadRecord)

    def _read_one(self, value: object) -> Record:
        record = read_record(value)
        if isinstance(record, Capture) and (fault := self._limits.fault_in(record)):
            record = bad_record(record, "record_too_large", fault)
        if self._rollout_id is None or record.rollout_id == self._rollout_id:
            return record
        if isinstance(record, BadRecord):
            known = {"rollout_id": record.rollout_id or self._rollout_id, "model_call_id": record.model_call_id}
            return bad_record(known | {"attempt": record.attempt, "kind": record.kind}, record.code, record.detail)
        detail = f"rollout_id differs from the URL's {self._rollout_id}; send it to its own rollout, or to /v1/captures"
        return bad_record(record, "invalid_record", detail)

    def _tally(self, records: list[Record], outcomes: dict[int, bool | RollstitchError]) -> None:
        tally, tokens = Counter[tuple[bool, str]](), 0
        for place, record in enumerate(records):
            outcome = Invalid(record.code, record.detail) if isinstance(record, BadRecord) else outcomes[place]
            if outcome is True:
                self.report.accepted += 1
                tokens += len(record.generation_token_ids) if isinstance(record, Capture) else 0
                name = "accepted"
            elif outcome is False:
                self.report.duplicates += 1
                name = "duplicate"
            else:
                self._reject(self.count + place, record, outcome)
                name = outcome.code
            tally[type(record) is Event, name] += 1
        for (is_event, name), count in tally.items():
            (self._meters.events if is_event else self._meters.captures).labels(name).inc(count)
        self._meters.tokens_captured.inc(tokens)

    def _reject(self, index: int, record: Record, error: RollstitchError) -> None:
        status = 422 if isinstance(error, Invalid) else 409
        self.report.rejected.append(
            Rejection(index, record.rollout_id, record.model_call_id, error.code, status, error.detail)
        )
        self.status = max(self.status, 422 if isinstance(error, Invalid) else 409)
