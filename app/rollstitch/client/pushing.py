"""Sends records in as few requests as it can, because a request costs far more than a record does."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from pydantic import BaseModel

from rollstitch.client.compression import Compressor
from rollstitch.client.connection import Connection
from rollstitch.client.push_socket import PushSocket
from rollstitch.records import wire
from rollstitch.records.errors import Rejected
from rollstitch.records.replies import IngestReport, Rejection

_REQUEST_BYTES = 8 * 2**20
_REQUEST_RECORDS = 4096
_QUEUES = 2  # so that one request is being made while the server works on another
_STATE_CODES = ("wrong_attempt", "rollout_sealed", "rollout_retired", "conflicting_capture", "base_unknown")
_IDS = ("kind", "rollout_id", "model_call_id", "attempt")
_PLACE = re.compile(r"^record \d+")


class _Outgoing:
    __slots__ = ("data", "fault", "index", "is_ours", "record")

    def __init__(self, index: int, record: Any, compressor: Compressor) -> None:
        self.index, self.record = index, record
        self.fault: str | None = None
        self.is_ours = False  # a delta of this client's making
        given = record if type(record) is dict else _as_dict(record)
        try:
            sent = None if given is None else compressor.compress(given)
            self.data = wire.pack(sent and _ids_first(sent))
            self.is_ours = sent is not None and sent is not given and sent.get("prompt_base") is not None
        except Exception as error:  # converting a caller's array runs the caller's code
            self.fault = f"it cannot be encoded ({error}); send plain values, lists and numpy arrays"
            self.data = _stand_in(given or {})


def _as_dict(record: object) -> dict[str, Any] | None:
    """None for what is no record at all. The server refuses a nil in its place, where a list would confuse it."""
    if isinstance(record, BaseModel):
        return wire.stated_fields(record)
    return dict(record) if isinstance(record, Mapping) else None


def _ids_first(record: dict[str, Any]) -> dict[str, Any]:
    """The server reads only the opening of a record that is too large, and must still learn which rollout to mask."""
    return {name: None for name in _IDS if name in record} | record


def _stand_in(record: dict[str, Any]) -> bytes:
    """A record that the server refuses and remembers, so that the rollout cannot seal one call short."""
    fields: dict[str, Any] = {"unencodable": True}
    for name in record.keys() & _IDS:
        value = record[name]
        if isinstance(value, str):
            fields[name] = value.encode(errors="replace").decode()
        else:
            fields[name] = int(value) if isinstance(value, Integral) and abs(int(value)) < 2**63 else None
    return wire.pack(fields)


class Pusher:
    def __init__(self, connection: Connection, compressor: Compressor) -> None:
        self._connection, self._compressor = connection, compressor
        self._queues: list[list[tuple[Any, asyncio.Future[None]]]] = [[] for _ in range(_QUEUES)]
        self._sockets = [PushSocket(connection) for _ in range(_QUEUES)]
        self._senders: dict[int, asyncio.Task[None]] = {}

    def push(self, record: Any) -> "asyncio.Future[None]":
        """Joins the record to whatever else is waiting. One rollout keeps to one queue, and so to its order."""
        rollout_id = record.get("rollout_id") if isinstance(record, dict) else getattr(record, "rollout_id", None)
        number = hash(rollout_id) % _QUEUES if isinstance(rollout_id, str) else 0
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queues[number].append((record, future))
        if number not in self._senders:
            self._senders[number] = asyncio.create_task(self._drain(number))
        return future

    async def close(self) -> None:
        while self._senders:
            await asyncio.wait(list(self._senders.values()))
        for socket in self._sockets:
            await socket.close()

    async def push_many(self, records: Iterable[Any], via: PushSocket | None = None) -> IngestReport:
        report = IngestReport()
        for request in self._requests(enumerate(records)):
            await self._send(request, report, via or self._connection)
        report.rejected.sort(key=lambda rejection: rejection.index)
        return report

    async def _drain(self, number: int) -> None:
        waiting: list[tuple[Any, asyncio.Future[None]]] = []
        try:
            while waiting := self._queues[number]:
                self._queues[number] = []
                errors: dict[int, Exception]
                try:
                    report = await self.push_many([record for record, _ in waiting], self._sockets[number])
                    errors = {rejection.index: _error_of(rejection) for rejection in report.rejected}
                except Exception as error:
                    errors = dict.fromkeys(range(len(waiting)), error)
                for index, (_, future) in enumerate(waiting):
                    if future.done():
                        continue
                    if index in errors:
                        future.set_exception(errors[index])
                    else:
                        future.set_result(None)
        finally:
            del self._senders[number]
            for _, future in waiting:
                future.cancel()

    def _requests(self, records: Iterable[tuple[int, Any]]) -> Iterator[list[_Outgoing]]:
        request, size = [], 0
        for index, record in records:
            request.append(outgoing := _Outgoing(index, record, self._compressor))
            size += len(outgoing.data)
            if size >= _REQUEST_BYTES or len(request) >= _REQUEST_RECORDS:
                yield request
                request, size = [], 0
        if request:
            yield request

    async def _send(self, request: list[_Outgoing], report: IngestReport, via: PushSocket | Connection) -> None:
        requests = [request]
        while requests:
            request = requests.pop(0)
            reply = await via.push(b"".join([outgoing.data for outgoing in request]))
            report.accepted += reply["accepted"]
            report.duplicates += reply["duplicates"]
            again = []
            for fields in reply["rejected"]:
                rejection, outgoing = Rejection(**fields), request[fields["index"]]
                self._compressor.forget(rejection.rollout_id or "")
                if rejection.code == "base_unknown" and outgoing.is_ours:
                    again.append((outgoing.index, outgoing.record))
                    continue
                detail = _PLACE.sub(f"record {outgoing.index}", rejection.detail)
                rejection.index = outgoing.index
                rejection.detail = f"{detail.partition(': ')[0]}: {outgoing.fault}" if outgoing.fault else detail
                report.rejected.append(rejection)
            # The server stops reading at a record that is too large.
            unread = request[reply["accepted"] + reply["duplicates"] + len(reply["rejected"]) :]
            again += [(outgoing.index, outgoing.record) for outgoing in unread if reply["rejected"]]
            requests[:0] = self._requests(again)


def _error_of(rejection: Rejection) -> Rejected:
    # Its place among other callers' records would mean nothing to this one.
    error = Rejected(rejection.code, _PLACE.sub("record", rejection.detail))
    error.status = 409 if rejection.code in _STATE_CODES else 422
    return error
