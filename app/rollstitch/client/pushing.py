"""Sends records in as few requests as it can, because a request costs far more than a record does."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from numbers import Integral
from typing import Any

from pydantic import BaseModel

from rollstitch.client.compression import Compressor, LeftOut
from rollstitch.client.connection import Connection
from rollstitch.client.debts import UNDELIVERED, Debts, Ids
from rollstitch.client.push_socket import PushSocket
from rollstitch.errors import Rejected, RollstitchError, shown
from rollstitch.records.capture import VANISHED
from rollstitch.records.replies import IngestReport, Rejection
from rollstitch.wire import encoding

_REQUEST_BYTES = 8 * 2**20
_REQUEST_RECORDS = 4096
_QUEUES = 2  # so that one request is being made while the server works on another
_STATE_CODES = ("wrong_attempt", "rollout_sealed", "rollout_retired", "conflicting_capture", "base_unknown")
_IDS = ("kind", "rollout_id", "model_call_id", "attempt")
_LAST_TRY_SECONDS = 1
_PLACE = re.compile(r"^record \d+")


class Outgoing:
    """A record, encoded at once, so that its owner may change it while it waits."""

    __slots__ = ("data", "fault", "given_ids", "left_out", "rollout_id")

    def __init__(self, record: Any, compressor: Compressor) -> None:
        self.fault: str | None = None
        self.left_out: LeftOut | None = None
        given = record if type(record) is dict else _as_dict(record)
        if given is None:
            self.fault = f"it is {shown(record)}; give push one dict or Capture, and push_many a list of them"
        self.given_ids = {name: given[name] for name in _IDS if name in given} if given else {}
        rollout_id = self.given_ids.get("rollout_id")
        self.rollout_id = rollout_id if isinstance(rollout_id, str) else ""
        try:
            sent, self.left_out = (None, None) if given is None else compressor.compress(given)
            # The server reads only the opening of a record that is too large, and must still learn whose it is.
            self.data = encoding.pack(sent and self.given_ids | sent)
        except Exception as error:  # converting a caller's array runs the caller's code
            self.fault = f"it cannot be encoded ({error}); send plain values, lists and numpy arrays"
            # The server refuses and remembers this, so the rollout cannot seal one call short.
            self.data = encoding.pack(self.ids | {"unencodable": True})

    @property
    def ids(self) -> Ids:
        return encodable(self.given_ids)


_Request = list[tuple[int, Outgoing]]  # with each record's place in the report


@dataclass(slots=True)
class _Batch:
    """Pushes that travel together. It is sent whether or not anyone still waits for it."""

    records: list[Outgoing] = field(default_factory=list)
    is_answered: asyncio.Event = field(default_factory=asyncio.Event)
    rejections: dict[int, Rejection] = field(default_factory=dict)
    failure: BaseException | None = None

    async def answered(self) -> None:
        await self.is_answered.wait()
        if self.failure:
            raise self.failure


def _as_dict(record: object) -> dict[str, Any] | None:
    """None for what is no record at all. The server refuses a nil in its place, where a list would confuse it."""
    if isinstance(record, BaseModel):
        return encoding.stated_fields(record)
    return dict(record) if isinstance(record, Mapping) else None


def encodable(ids: dict[str, Any]) -> Ids:
    fields: Ids = {}
    for name, value in ids.items():
        if isinstance(value, str):
            fields[name] = value.encode(errors="replace").decode()
        else:
            fields[name] = int(value) if isinstance(value, Integral) and abs(int(value)) < 2**63 else None
    return fields


class Pusher:
    """For one event loop."""

    def __init__(self, connection: Connection, compressor: Compressor, debts: Debts) -> None:
        self._connection, self._compressor, self._debts = connection, compressor, debts
        self._unqueued: set[asyncio.Event] = set()  # each is set once its push has ended
        self._sockets = [PushSocket(connection) for _ in range(_QUEUES)]
        self._senders: dict[int, asyncio.Task[None]] = {}
        self._next: dict[int, _Batch] = {}  # by queue
        self._unanswered: dict[str, list[_Batch]] = {}  # by rollout: at most the one under way, and the next

    async def push(self, outgoing: Outgoing) -> None:
        """Joins the record to whatever else is waiting. One rollout keeps to one queue, and so to its order."""
        number = hash(outgoing.rollout_id) % _QUEUES
        batch = self._next.get(number) or self._next.setdefault(number, _Batch())
        index = len(batch.records)
        batch.records.append(outgoing)
        batches = self._unanswered.setdefault(outgoing.rollout_id, [])
        if not batches or batches[-1] is not batch:
            batches.append(batch)
        if number not in self._senders:
            self._senders[number] = asyncio.create_task(self._drain(number))
        await batch.answered()
        if index in batch.rejections:
            raise _error_of(batch.rejections[index])

    async def settle(self, rollout_ids: Iterable[object]) -> None:
        """Waits for the pushes of these rollouts so far. A seal that overtook one would train a call short."""
        await asyncio.sleep(0)  # lets a push start that was only just made a task
        for batch in [b for each in rollout_ids if isinstance(each, str) for b in self._unanswered.get(each, ())]:
            await batch.answered()
        for has_ended in list(self._unqueued):
            await has_ended.wait()
        await self._debts.pay()

    @contextmanager
    def ahead_of_seals(self) -> Iterator[None]:
        """For a push that does not go through the queues."""
        self._unqueued.add(has_ended := asyncio.Event())
        try:
            yield
        finally:
            self._unqueued.discard(has_ended)
            has_ended.set()

    async def close(self) -> None:
        while self._senders:
            await asyncio.wait(list(self._senders.values()))
        with suppress(RollstitchError, TimeoutError):
            async with asyncio.timeout(_LAST_TRY_SECONDS):
                await self._debts.pay()
        for socket in self._sockets:
            await socket.close()

    async def push_many(self, records: Iterable[Any]) -> IngestReport:
        with self.ahead_of_seals():
            return await self._send_all((Outgoing(record, self._compressor) for record in records), self._connection)

    async def _drain(self, number: int) -> None:
        try:
            while batch := self._next.pop(number, None):
                try:
                    report = await self._send_all(batch.records, self._sockets[number])
                    batch.rejections = {rejection.index: rejection for rejection in report.rejected}
                except Exception as error:
                    batch.failure = error
                except asyncio.CancelledError as cancelled:
                    batch.failure = cancelled
                    raise
                finally:
                    self._answer(batch)
        finally:
            del self._senders[number]

    def _answer(self, batch: _Batch) -> None:
        batch.is_answered.set()
        for rollout_id in {outgoing.rollout_id for outgoing in batch.records}:
            del self._unanswered[rollout_id][0]
            if not self._unanswered[rollout_id]:
                del self._unanswered[rollout_id]

    async def _send_all(self, records: Iterable[Outgoing], via: PushSocket | Connection) -> IngestReport:
        report = IngestReport()
        unsent = _requests(enumerate(records))
        for first in unsent:
            requests = [first]
            try:
                await self._debts.pay()
                while requests:
                    requests[:1] = _requests(await self._send(requests[0], report, via))
            except BaseException:
                self._debts.add((each.ids for request in chain(requests, unsent) for _, each in request), UNDELIVERED)
                raise
        report.rejected.sort(key=lambda rejection: rejection.index)
        return report

    async def _send(self, request: _Request, report: IngestReport, via: PushSocket | Connection) -> _Request:
        """Returns what must be sent again."""
        reply = await via.push(b"".join([outgoing.data for _, outgoing in request]))
        report.accepted += reply["accepted"]
        report.duplicates += reply["duplicates"]
        baseless = []
        for fields in reply["rejected"]:
            rejection, (index, outgoing) = Rejection(**fields), request[fields["index"]]
            self._compressor.forget(outgoing.rollout_id)
            if rejection.code == "base_unknown" and outgoing.left_out:
                # A reused id may start like a forgotten prompt, but does not hold a forgotten reply.
                if vanished := outgoing.left_out.last_generator():
                    self._debts.add([outgoing.ids | {"model_call_id": vanished}], VANISHED)
                baseless.append((index, outgoing.left_out, outgoing.data))
                continue
            detail = _PLACE.sub(f"record {index}", rejection.detail)
            rejection.index = index
            rejection.detail = f"{detail.partition(': ')[0]}: {outgoing.fault}" if outgoing.fault else detail
            report.rejected.append(rejection)
        await self._debts.pay()
        again = [(index, Outgoing(left_out.restored(data), self._compressor)) for index, left_out, data in baseless]
        # The server stops reading at a record that is too large.
        unread = request[reply["accepted"] + reply["duplicates"] + len(reply["rejected"]) :]
        return again + unread if reply["rejected"] else []


def _requests(records: Iterable[tuple[int, Outgoing]]) -> Iterator[_Request]:
    request, size = [], 0
    for index, outgoing in records:
        request.append((index, outgoing))
        size += len(outgoing.data)
        if size >= _REQUEST_BYTES or len(request) >= _REQUEST_RECORDS:
            yield request
            request, size = [], 0
    if request:
        yield request


def _error_of(rejection: Rejection) -> Rejected:
    # Its place among other callers' records would mean nothing to this one.
    error = Rejected(rejection.code, _PLACE.sub("record", rejection.detail))
    error.status = 409 if rejection.code in _STATE_CODES else 422
    return error
