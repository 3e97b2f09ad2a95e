"""Turns a push's bytes into records that are ready for the writer, wherever that holds up the fewest others.

Parsing is one call that no other thread can interrupt. So a little is done on the event loop, more in a worker, and a
record of millions of values in a process of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeVar

from anyio import to_process
from msgspec import Struct

from rollstitch.ledger.arrival import Admissible, arrival_of
from rollstitch.records.capture import BadRecord, Capture, Record, bad_record, read_record
from rollstitch.service.limits import Limits
from rollstitch.service.service import Service, in_worker
from rollstitch.wire.encoding import MSGPACK
from rollstitch.wire.framing import Frame, framer_for, records_in
from rollstitch.wire.parsing import count_values

Result = TypeVar("Result")
_INLINE_BYTES = 2**17  # for less than this, a thread costs more CPU and answers no sooner
_FRAMED_AT_ONCE = 2**17  # bytes, so that a stream of rubbish is given up before it is all decoded
_HEAVY_BYTES, _HEAVY_VALUES = 2**22, 2**19
_MOST_REJECTIONS = 10_000
_RECORDS_A_STEP = 64


def is_heavy(data: bytes | bytearray, media_type: str) -> bool:
    return len(data) > _HEAVY_BYTES and (media_type != MSGPACK or count_values(data) > _HEAVY_VALUES)


async def decoded(service: Service, size: int, decode: Callable[[], Result], is_apart: bool = False) -> Result:
    """To run in a process apart, ``decode`` and its result must be fit to pickle."""
    if is_apart:
        return await to_process.run_sync(decode, cancellable=True, limiter=service.decoders)
    return decode() if size < _INLINE_BYTES else await in_worker(service.decoders, decode)


class Checker(Struct, frozen=True):
    limits: Limits
    rollout_id: str | None  # that the URL names

    def all(self, values: Iterable[object], rejections: int = 0) -> list[Admissible]:
        """Each step runs over a block of records, which keeps its code in the CPU's cache and saves a quarter."""
        records: list[Admissible] = []
        unread = iter(values)
        while block := [read_record(value) for value in list(islice(unread, _RECORDS_A_STEP))]:
            for record in map(self._admissible, block):
                if rejections >= _MOST_REJECTIONS:
                    detail = f"{rejections} records were refused, so the rest were not read; fix those, and resend"
                    return [*records, BadRecord("too_many_rejections", detail)]
                records.append(record)
                rejections += isinstance(record, BadRecord)
        return records

    def _admissible(self, record: Record) -> Admissible:
        if fault := self.limits.fault_in(record):
            record = bad_record(record, "record_too_large", fault)
        if self.rollout_id is None or record.rollout_id == self.rollout_id:
            return arrival_of(record) if isinstance(record, Capture) else record
        if isinstance(record, BadRecord):
            return replace(record, rollout_id=record.rollout_id or self.rollout_id)
        detail = f"rollout_id differs from the URL's {self.rollout_id}; send it to its own rollout, or to /v1/captures"
        return bad_record(record, "invalid_record", detail)


class Decoder:
    """For one stream of records."""

    def __init__(self, service: Service, media_type: str, largest_record: int, rollout_id: str | None) -> None:
        self._service, self._media_type = service, media_type
        self._framer = framer_for(media_type, largest_record)
        self._checker = Checker(service.limits, rollout_id)
        self._rejections = 0
        self.has_given_up = False

    @property
    def held_bytes(self) -> int:
        return self._framer.held_bytes

    async def decode(self, data: bytes, last: bool) -> list[Admissible]:
        """The records that ``data`` completes."""
        frames = self._frames(data, last)
        records, heavy = await decoded(self._service, len(data) + self.held_bytes, partial(self._light, frames))
        while heavy is not None:
            records += await decoded(self._service, 0, partial(_checked, self._checker, heavy, self._media_type), True)
            more, heavy = await in_worker(self._service.decoders, self._light, frames)
            records += more
        return records

    def _frames(self, data: bytes, last: bool) -> Iterator[Frame]:
        for at in range(0, len(data) or 1, _FRAMED_AT_ONCE):
            yield from self._framer.cut(data[at : at + _FRAMED_AT_ONCE], last and at + _FRAMED_AT_ONCE >= len(data))
        self.has_given_up = self._framer.is_broken

    def _light(self, frames: Iterator[Frame]) -> tuple[list[Admissible], bytearray | None]:
        """The records up to the next heavy frame, and that frame."""
        heavy = None
        parsed = []  # freeing a large one right after its parse would hold the interpreter for both

        def values() -> Iterator[object]:
            nonlocal heavy
            for frame in frames:
                if isinstance(frame, bytearray) and is_heavy(frame, self._media_type):
                    heavy = frame
                    return
                parsed.append(frame)
                yield from records_in(frame, self._media_type)

        records = self._checker.all(values(), self._rejections)
        self._rejections += sum([type(record) is BadRecord for record in records])
        if self._rejections > _MOST_REJECTIONS:
            self.has_given_up, heavy = True, None
        return records, heavy


def _checked(checker: Checker, frame: Frame, media_type: str) -> list[Admissible]:
    return checker.all(records_in(frame, media_type))
