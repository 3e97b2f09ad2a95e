"""One request's records on their way into the store, in batches, with one report for them all."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from rollstitch.records.capture import BadRecord, Capture, Event, Record, bad_record, read_record
from rollstitch.records.errors import Invalid, RollstitchError
from rollstitch.records.replies import IngestReport, Rejection
from rollstitch.service import steps
from rollstitch.service.lane import Lane
from rollstitch.service.meters import Meters
from rollstitch.store.protocol import Key


class Intake:
    def __init__(self, lane: Lane, meters: Meters, run: str, rollout_id: str | None) -> None:
        self._lane, self._meters = lane, meters
        self._run, self._rollout_id = run, rollout_id
        self._count = 0
        self.report = IngestReport()
        self.status = 200

    def read(self, values: Iterable[object]) -> list[Record]:
        """Validates. It is the slow half, and any thread may run it."""
        return [self._read_one(value) for value in values]

    def _read_one(self, value: object) -> Record:
        record = read_record(value)
        if self._rollout_id is None or record.rollout_id == self._rollout_id:
            return record
        if isinstance(record, BadRecord):
            known = {"rollout_id": record.rollout_id or self._rollout_id, "model_call_id": record.model_call_id}
            return bad_record(known | {"attempt": record.attempt, "kind": record.kind}, record.code, record.detail)
        detail = f"rollout_id differs from the URL's {self._rollout_id}; send it to its own rollout, or to /v1/captures"
        return bad_record(record, "invalid_record", detail)

    async def store(self, records: list[Record]) -> None:
        """Returns once they are durable."""
        outcomes: dict[int, bool | RollstitchError] = {}
        places: dict[str, list[int]] = {}
        for place, record in enumerate(records):
            if isinstance(record, BadRecord) and (record.rollout_id is None or record.model_call_id is None):
                outcomes[place] = Invalid(record.code, record.detail)
            else:
                places.setdefault(record.rollout_id or "", []).append(place)
        work = [
            (Key(self._run, rollout_id), partial(steps.ingest, [records[place] for place in own]))
            for rollout_id, own in places.items()
        ]
        for own, results in zip(places.values(), await self._lane.run_all(work), strict=True):
            outcomes.update(zip(own, results if isinstance(results, list) else [results] * len(own), strict=True))
        self._tally(records, outcomes)
        self._count += len(records)

    def _tally(self, records: list[Record], outcomes: dict[int, bool | RollstitchError]) -> None:
        tally, tokens = Counter[tuple[bool, str]](), 0
        for place, record in enumerate(records):
            outcome = outcomes[place]
            if outcome is True:
                self.report.accepted += 1
                tokens += len(record.generation_token_ids) if isinstance(record, Capture) else 0
                name = "accepted"
            elif outcome is False:
                self.report.duplicates += 1
                name = "duplicate"
            else:
                self._reject(self._count + place, record, outcome)
                name = outcome.code
            tally[type(record) is Event, name] += 1
        for (is_event, name), count in tally.items():
            (self._meters.events if is_event else self._meters.captures).labels(name).inc(count)
        self._meters.tokens_captured.inc(tokens)

    def _reject(self, index: int, record: Record, error: RollstitchError) -> None:
        ids = f" ({record.rollout_id or '?'}/{record.model_call_id or '?'})" * bool(
            record.rollout_id or record.model_call_id
        )
        detail = f"record {index}{ids}: {error.detail}"
        self.report.rejected.append(Rejection(index, record.rollout_id, record.model_call_id, error.code, detail))
        self.status = max(self.status, 422 if isinstance(error, Invalid) else 409)
