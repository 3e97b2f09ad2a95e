"""Cuts a byte stream into records as it arrives. One that cannot be decoded never costs the ones beside it."""

import codecs
import re
from dataclasses import dataclass, replace
from typing import Any, Protocol

import msgpack
import orjson
import pydantic_core

from rollstitch.records.errors import Invalid, TooLarge
from rollstitch.records.wire import JSON, MSGPACK, NDJSON

LARGEST_RECORD = 2**31 - 1
# A byte of input can become dozens in memory, so the values in one record are limited as well as its bytes.
MOST_VALUES = 2**24
_VALUES_A_CONTAINER = 4
_ALWAYS_AFFORDABLE = MOST_VALUES // (_VALUES_A_CONTAINER + 1)  # bytes
_ARRAY_CURE = "send arrays in msgpack's binary form, and many records as a stream"
_MSGPACK_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MSGPACK_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_MSGPACK_NUMBERS = re.compile(rb"(?:[\0-\x7f\xe0-\xff]|\xcc.|\xcd..|[\xca\xce]....|\xcb.{8}){1,65536}+", re.DOTALL)
_BLANK_LINES = re.compile(rb"\n\s*\n")


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands in the stream for bytes that are not a record. ``salvage`` may still tell whose they were."""

    detail: str
    salvage: object = None
    code: str = "malformed_record"


class Framer(Protocol):
    is_broken: bool  # nothing more can be read

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        """The values that ``data`` completes; ``last`` marks the end of the stream."""


def framer_for(media_type: str, largest_record: int = LARGEST_RECORD) -> Framer:
    if media_type == JSON:
        return DocumentFramer(largest_record)
    return MsgpackFramer(largest_record) if media_type == MSGPACK else LineFramer(largest_record)


def parse_json(text: bytes | bytearray) -> Any:
    if len(text) > _ALWAYS_AFFORDABLE:
        containers = text.count(b"[") + text.count(b"{")
        if text.count(b",") + _VALUES_A_CONTAINER * containers > MOST_VALUES:
            return _too_many_values(_salvage_json(text[:4096]))
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        fault = f"{error.msg} at " + (f"line {error.lineno}, " if error.lineno > 1 else "") + f"column {error.colno}"
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in text[:4]:
        return Unreadable("the text is UTF-16 or binary; save it as UTF-8")
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        # Python's json module writes NaN and Infinity. Reading them lets validation name the field.
        return pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError:
        return Unreadable(f"not valid UTF-8 JSON ({fault}); send each record whole", _salvage_json(text))


def _salvage_json(text: bytes | bytearray) -> object:
    try:
        return pydantic_core.from_json(text.decode(errors="replace"), allow_partial=True)
    except ValueError:
        return None


def parse_msgpack(data: bytes | bytearray | memoryview) -> Any:
    """``data`` is known to be one whole value. Otherwise its headers could reserve room for values that never come."""
    if len(data) > _ALWAYS_AFFORDABLE and _lists_too_many(data):
        return _too_many_values(_salvage_msgpack(data))
    try:
        return msgpack.unpackb(data)
    except (ValueError, OverflowError) as error:
        fault = str(error) or type(error).__name__
    try:
        salvage = msgpack.unpackb(data, unicode_errors="replace", strict_map_key=False)
    except (ValueError, TypeError, OverflowError):
        salvage = None
    return Unreadable(f"not valid msgpack ({fault}); send maps with UTF-8 strings as keys", salvage)


def _lists_too_many(data: bytes | bytearray | memoryview) -> bool:
    """Adds up the headers without building anything."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(data)
    spent = 0
    while spent <= MOST_VALUES and (at := unpacker.tell()) < len(data):
        if data[at] in _MSGPACK_LISTS:
            spent += _VALUES_A_CONTAINER + unpacker.read_array_header()
        elif data[at] in _MSGPACK_MAPS:
            spent += _VALUES_A_CONTAINER + 2 * unpacker.read_map_header()
        elif numbers := _MSGPACK_NUMBERS.match(data, at):  # a plain list of tokens must not cost a step each
            unpacker.read_bytes(numbers.end() - at)
        else:
            unpacker.skip()
    return spent > MOST_VALUES


def _parse_one_msgpack(data: bytes) -> Any:
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(data)
    try:
        unpacker.skip()
    except (ValueError, msgpack.UnpackException):
        return Unreadable("not valid msgpack, or it is cut short; send it whole")
    if unpacker.tell() < len(data):
        return Unreadable("not one msgpack value but several; send one")
    del unpacker
    return parse_msgpack(data)


def _too_many_values(salvage: object) -> Unreadable:
    return _oversized(f"too large: it lists more than {MOST_VALUES} values; {_ARRAY_CURE}", salvage)


def _oversized(detail: str, opening: object) -> Unreadable:
    """Only the record's opening was read. Its call and attempt may come later, and it must mask all the same."""
    known = {"model_call_id": "oversized-record", "attempt": None} | opening if isinstance(opening, dict) else None
    return Unreadable(detail, known, "record_too_large")


def parse_document(data: bytes, media_type: str) -> Any:
    """A body that is one value."""
    value = _parse_one_msgpack(data) if media_type == MSGPACK else parse_json(data)
    if isinstance(value, Unreadable):
        detail = f"the body is {value.detail.removeprefix('the text is ')}"
        raise (
            TooLarge("body_too_large", detail)
            if value.code == "record_too_large"
            else Invalid("malformed_body", detail)
        )
    return value


def _too_large(largest: int, salvage: object) -> Unreadable:
    detail = f"it is larger than {largest} bytes; send arrays as msgpack and prompts as deltas (--max-record-mb)"
    return _oversized(detail, salvage)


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
                values.append(_too_large(self._largest, _salvage_json(self._partial[:4096])))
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
            return [_too_large(self._largest, _salvage_json(self._text[:4096]))]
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
            refusal = _too_large(self._largest, _salvage_msgpack(self._pending))
            return [*values, replace(refusal, detail=f"{refusal.detail}. Nothing after it was read")]
        if last and (self._pending or self._still_listed > 0):
            return self._give_up(values, "the msgpack stream ends inside it; resend it whole")
        return values

    def _take(self, values: list[Any]) -> None:
        start = 0
        try:
            with memoryview(self._pending) as pending:
                if self._pending_at == 0 and pending and pending[0] in _MSGPACK_LISTS:
                    self._still_listed = self._unpacker.read_array_header()
                    start = self._unpacker.tell()
                while start < len(pending):
                    # Skipping finds the end without building anything, so a bad string or key spoils one record only.
                    self._unpacker.skip()
                    end = self._unpacker.tell() - self._pending_at
                    with pending[start:end] as record:
                        too_large = end - start > self._largest
                        values.append(
                            _too_large(self._largest, _salvage_msgpack(record)) if too_large else parse_msgpack(record)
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
        return [*values, Unreadable(detail, _salvage_msgpack(self._pending))]


def _salvage_msgpack(data: bytes | bytearray | memoryview) -> dict[str, Any]:
    """The leading fields of a map that is cut short."""
    unpacker, fields = msgpack.Unpacker(max_buffer_size=4096), {}
    unpacker.feed(data[:4096])
    try:
        for _ in range(unpacker.read_map_header()):
            name = unpacker.unpack()
            fields[name] = unpacker.unpack()
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        pass
    return fields
