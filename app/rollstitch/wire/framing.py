"""Cuts a byte stream into records as it arrives. One that cannot be decoded never costs the ones beside it."""

import codecs
import re
from dataclasses import replace
from typing import Any, Protocol

import msgpack

from rollstitch.wire.encoding import JSON, MSGPACK, NDJSON
from rollstitch.wire.parsing import (
    MSGPACK_LISTS,
    Unreadable,
    oversized,
    parse_json,
    parse_msgpack,
    salvage_json,
    salvage_msgpack,
)

LARGEST_RECORD = 2**31 - 1
_BLANK_LINES = re.compile(rb"\n\s*\n")


class Framer(Protocol):
    is_broken: bool  # nothing more can be read

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        """The values that ``data`` completes; ``last`` marks the end of the stream."""


def framer_for(media_type: str, largest_record: int = LARGEST_RECORD) -> Framer:
    if media_type == JSON:
        return DocumentFramer(largest_record)
    return MsgpackFramer(largest_record) if media_type == MSGPACK else LineFramer(largest_record)


def _too_large(largest: int, salvage: object) -> Unreadable:
    detail = f"it is larger than {largest} bytes; send arrays as msgpack and prompts as deltas (--max-record-mb)"
    return oversized(detail, salvage)


class LineFramer:
    """JSON Lines as people save them: any line ending, blank lines, a BOM, no final newline."""

    def __init__(self, largest_record: int = LARGEST_RECORD) -> None:
        self._largest = largest_record
        self._partial = bytearray()
        self._skipping = False  # inside a line that was already refused for its size
        self.is_broken = False

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        values: list[Any] = []
        # Blank lines go in one pass, because a few bytes of gzip can hold millions.
        data = _BLANK_LINES.sub(b"\n", data.replace(b"\r", b"\n"))
        for piece in [*data.splitlines(keepends=True), *([b"\n"] if last else [])]:
            whole = piece.endswith(b"\n")
            if self._skipping:
                self._skipping = not whole
                continue
            self._partial += piece
            if len(self._partial) > self._largest:
                values.append(_too_large(self._largest, salvage_json(self._partial[:4096])))
                self._skipping = not whole
            elif not whole:
                continue
            elif (line := self._partial.strip()) and line != codecs.BOM_UTF8:
                values.append(parse_json(line))
            self._partial.clear()
        return values


class DocumentFramer:
    """One JSON record, or a list of them. It can only be read once it is whole."""

    def __init__(self, largest_record: int = LARGEST_RECORD) -> None:
        self._largest = largest_record
        self._text = bytearray()
        self.is_broken = False

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        if self.is_broken:
            return []
        self._text += data
        if len(self._text) > self._largest:
            self.is_broken = True
            return [_too_large(self._largest, salvage_json(self._text[:4096]))]
        if not last:
            return []
        value = parse_json(self._text)
        if isinstance(value, Unreadable):
            return [replace(value, detail=f"{value.detail} (JSON Lines need Content-Type: {NDJSON})")]
        return value if isinstance(value, list) else [value]


class MsgpackFramer:
    """Concatenated maps, or one list of them."""

    def __init__(self, largest_record: int = LARGEST_RECORD) -> None:
        self._largest = largest_record
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)
        self._pending = bytearray()  # from the start of the first unfinished record
        self._pending_at = 0  # that record's place in the stream
        self._still_listed = 0  # records that the list's header has promised
        self.is_broken = False

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        if self.is_broken:
            return []
        self._unpacker.feed(data)
        self._pending += data
        values: list[Any] = []
        try:
            self._take(values)
        except (ValueError, msgpack.UnpackException):
            return self._give_up(values, "not valid msgpack, so nothing after it could be read; resend from here")
        if len(self._pending) > self._largest:
            self.is_broken = True
            refusal = _too_large(self._largest, salvage_msgpack(self._pending))
            return [*values, replace(refusal, detail=f"{refusal.detail}. Nothing after it was read")]
        if last and (self._pending or self._still_listed > 0):
            return self._give_up(values, "the msgpack stream ends inside it; resend it whole")
        return values

    def _take(self, values: list[Any]) -> None:
        start = 0
        try:
            with memoryview(self._pending) as pending:
                if self._pending_at == 0 and pending and pending[0] in MSGPACK_LISTS:
                    self._still_listed = self._unpacker.read_array_header()
                    start = self._unpacker.tell()
                while start < len(pending):
                    # Skipping finds the end without building anything, so a bad string or key spoils one record only.
                    self._unpacker.skip()
                    end = self._unpacker.tell() - self._pending_at
                    with pending[start:end] as record:
                        too_large = end - start > self._largest
                        values.append(
                            _too_large(self._largest, salvage_msgpack(record)) if too_large else parse_msgpack(record)
                        )
                    self._still_listed -= 1
                    start = end
        except msgpack.OutOfData:
            pass
        finally:
            del self._pending[:start]
            self._pending_at += start

    def _give_up(self, values: list[Any], detail: str) -> list[Any]:
        self.is_broken = True
        return [*values, Unreadable(detail, salvage_msgpack(self._pending))]
