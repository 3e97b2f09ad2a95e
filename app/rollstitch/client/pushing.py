"""Sends records in as few requests as it can, because a request costs far more than a record does."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from rollstitch.client.compression import Compressor, Omitted
from rollstitch.client.connection import Connection
from rollstitch.client.debts import Debts
from rollstitch.client.push_socket import PushSocket
from rollstitch.errors import Rejected, RejectedByState, RollstitchError, Unavailable, shown
from rollstitch.records.capture import VANISHED, annotated_in
from rollstitch.records.replies import IngestReport, Rejection
from rollstitch.records.stand_in import ID_FIELDS, ids_of, stand_in
from rollstitch.wire import encoding

_REQUEST_BYTES = 8 * 2**20
_REQUEST_RECORDS = 4096
_QUEUES = 2  # so that one request is being made while the server works on another
_LAST_TRY_SECONDS = 1


class Outgoing:
    """A record, encoded at once, so that its owner may change it while it waits."""

    __slots__ = ("data", "fault", "ids", "omitted", "rollout_id", "settings")

    def __init__(self, record: Any, compressor: Compressor) -> None:
        self.fault: str | None = None
        self.omitted: Omitted | None = None
        self.settings: dict[str, Any] | None = None  # the answer to a begin
        given = record if type(record) is dict else _as_dict(record)
        if given is None:
            given, self.fault = (
                {},
                f"it is {shown(record)}; give push one dict or Capture, and push_many a list of them",
            )
        self.ids = {name: given[name] for name in ID_FIELDS if name in given}
        if "kind" in given:
            self.ids |= dict.fromkeys(annotated_in(given), True)
        rollout_id = self.ids.get("rollout_id")
        self.rollout_id = rollout_id if isinstance(rollout_id, str) else ""
        try:
            sent, self.omitted = compressor.compress(given)
            # The server reads only the opening of a record that is too large, and must still learn whose it is.
            self.data = encoding.pack(self.ids | sent)
        except Exception as error:  # converting a caller's array runs the caller's code
            self.data, self.fault = encoding.pack(stand_in(self.ids)), unencodable(error)


_Placed = tuple[int, Outgoing]  # with its place in the report


@dataclass(slots=True, eq=False)
class _Batch:
    """Pushes that travel together. It is sent whether or not anyone still waits for it."""

    sender: "asyncio.Task[None]" = field(init=False)
    records: list[Outgoing] = field(default_factory=list)
    rollout_ids: set[str] = field(default_factory=set)
    size: int = 0  # in bytes
    has_left: bool = False
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)
    rejections: dict[int, Rejection] | None = None  # None unless it was answered
    failure: Exception | None = None

    def add(self, outgoing: Outgoing) -> int:
        """Returns its place."""
        self.records.append(outgoing)
        self.rollout_ids.add(outgoing.rollout_id)
        self.size += len(outgoing.data)
        return len(self.records) - 1

    async def answer(self) -> dict[int, Rejection]:
        await self.has_ended.wait()
        if self.rejections is None:
            raise self.failure or Unavailable("push_cancelled", "the task that sent it was cancelled; push it again")
        return self.rejections


class Pusher:
    """For one event loop."""

    def __init__(self, connection: Connection, compressor: Compressor, debts: Debts) -> None:
        self._connection, self._compressor, self._debts = connection, compressor, debts
        self._sockets = [PushSocket(connection) for _ in range(_QUEUES)]
        self._queues: list[list[_Batch]] = [[] for _ in range(_QUEUES)]  # the one under way, and the next
        self._unqueued: set[asyncio.Event] = set()  # each is set once its push has ended

    async def push(self, outgoing: Outgoing) -> None:
        """Joins the record to whatever else is waiting."""
        number = self._queue_for(outgoing.rollout_id)
        queue = self._queues[number]
        if not queue or queue[-1].has_left or queue[-1].sender.cancelling():
            self._add_batch(queue, self._sockets[number])
        batch = queue[-1]
        index = batch.add(outgoing)
        if rejection := (await batch.answer()).get(index):
            raise error_of(rejection)

    async def push_many(self, records: Iterable[Any]) -> IngestReport:
        with self.ahead_of_seals():
            outgoing = (Outgoing(record, self._compressor) for record in records)
            try:
                return await self._send_all(outgoing, self._connection)
            except BaseException:
                if isinstance(records, Sized):  # any other may have no end
                    owe(self._debts, outgoing)
                raise

    async def settle(self, rollout_ids: Iterable[object] | None) -> None:
        """Waits for the pushes so far of these rollouts, or of all. A seal that overtook one would be a call short."""
        await asyncio.sleep(0)  # lets a push start that was only just made a task
        batches = [batch for queue in self._queues for batch in queue]
        if batches and rollout_ids is not None:
            named = {each for each in rollout_ids if isinstance(each, str)}
            batches = [batch for batch in batches if not named.isdisjoint(batch.rollout_ids)]
        for batch in batches:
            await batch.answer()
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
        while ends := [batch.has_ended for queue in self._queues for batch in queue] + list(self._unqueued):
            await ends[0].wait()
        with suppress(RollstitchError, TimeoutError):
            async with asyncio.timeout(_LAST_TRY_SECONDS):
                await self._debts.pay()
        for socket in self._sockets:
            await socket.close()

    def _queue_for(self, rollout_id: str) -> int:
        """The one that has a record of this rollout, which keeps them in order. Otherwise the lightest."""
        sizes = [0] * _QUEUES
        for number, queue in enumerate(self._queues):
            for batch in queue:
                if rollout_id in batch.rollout_ids:
                    return number
                sizes[number] += batch.size
        return sizes.index(min(sizes))

    def _add_batch(self, queue: list[_Batch], socket: PushSocket) -> None:
        async def send() -> None:
            while queue[0] is not batch:
                await queue[0].has_ended.wait()
            batch.has_left = True
            batch.sender.remove_done_callback(give_up)
            unsent = iter(batch.records)
            try:
                report = await self._send_all(unsent, socket)
                batch.rejections = {rejection.index: rejection for rejection in report.rejected}
            except Exception as error:
                batch.failure = error
            finally:
                if batch.rejections is None:
                    owe(self._debts, unsent)
                end()

        def give_up(_: object) -> None:
            owe(self._debts, batch.records)
            end()

        def end() -> None:
            queue.remove(batch)
            batch.has_ended.set()

        queue.append(batch := _Batch())
        batch.sender = asyncio.create_task(send())
        batch.sender.add_done_callback(give_up)  # a task that is cancelled before its start runs no `finally`

    async def _send_all(self, records: Iterable[Outgoing], via: PushSocket | Connection) -> IngestReport:
        report, unread = IngestReport(), enumerate(records)
        request: list[_Placed] = []
        try:
            while request or _fill(request, unread):
                await self._debts.pay()
                request = self._tally(request, await via.push(b"".join([each.data for _, each in request])), report)
        except BaseException:
            owe(self._debts, (each for _, each in request))
            raise
        report.rejected.sort(key=lambda rejection: rejection.index)
        return report

    def _tally(self, request: list[_Placed], reply: Any, report: IngestReport) -> list[_Placed]:
        """Returns what must be sent again."""
        report.accepted += reply["accepted"]
        report.duplicates += reply["duplicates"]
        for settings in reply.get("settings", ()):
            request[settings.pop("index")][1].settings = settings
        baseless = []
        for fields in reply["rejected"]:
            rejection, (index, outgoing) = Rejection(**fields), request[fields["index"]]
            if rejection.code == "base_unknown" and outgoing.omitted:
                self._compressor.forget(outgoing.rollout_id)
                # A reused id may start like a forgotten prompt, but does not hold a forgotten reply.
                if vanished := outgoing.omitted.last_generator():
                    self._debts.add("begin", ids_of(outgoing.ids | {"model_call_id": vanished}), VANISHED)
                baseless.append((index, outgoing.omitted.restored(outgoing.data)))
            else:
                report.rejected.append(replace(rejection, index=index, cause=outgoing.fault or rejection.cause))
        again = [(index, Outgoing(record, self._compressor)) for index, record in baseless]
        # The server stops reading at a record that is too large.
        unread = request[reply["accepted"] + reply["duplicates"] + len(reply["rejected"]) :]
        return again + unread if reply["rejected"] else []


def owe(debts: Debts, records: Iterable[Outgoing]) -> None:
    debts.add_undelivered((ids_of(each.ids), each.data) for each in records)


def _fill(request: list[_Placed], unread: Iterator[_Placed]) -> bool:
    """In place, so that what was read is not lost if the caller's iterator raises. False if nothing was left."""
    size = 0
    for index, outgoing in unread:
        request.append((index, outgoing))
        size += len(outgoing.data)
        if size >= _REQUEST_BYTES or len(request) >= _REQUEST_RECORDS:
            break
    return bool(request)


def _as_dict(record: object) -> dict[str, Any] | None:
    if isinstance(record, BaseModel):
        return encoding.stated_fields(record)
    return dict(record) if isinstance(record, Mapping) else None


def unencodable(error: Exception) -> str:
    return f"it cannot be encoded ({error}); send plain values, lists and numpy arrays"


def error_of(rejection: Rejection) -> Rejected:
    # Its place among other callers' records would mean nothing to this one.
    kind = RejectedByState if rejection.status == RejectedByState.status else Rejected
    return kind(rejection.code, rejection.described("record"))
