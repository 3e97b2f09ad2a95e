"""Decodes one value of JSON or msgpack, within a budget. What cannot be decoded says why, and whose it was."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

import msgpack
import orjson
import pydantic_core

from rollstitch.errors import Invalid, TooLarge
from rollstitch.wire.encoding import MSGPACK

# A byte of input can become dozens in memory, so the values in one record are limited as well as its bytes.
MOST_VALUES, MOST_CONTAINERS = 2**24, 2**22
_ALWAYS_AFFORDABLE = MOST_CONTAINERS  # bytes
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_ARRAY_CURE = "send arrays in msgpack's binary form, and many records as a stream"
MSGPACK_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
# By first byte: what follows, the width of its stated size, and the bytes that it has besides.
_MSGPACK_HEADERS = {
    **{first: ("bytes", width, 0) for first, width in zip(b"\xc4\xc5\xc6\xd9\xda\xdb", (1, 2, 4) * 2, strict=True)},
    **{first: ("bytes", width, 1) for first, width in zip(b"\xc7\xc8\xc9", (1, 2, 4), strict=True)},
    **{first: ("bytes", 0, size) for first, size in enumerate((8, 1, 2, 4, 8, 2, 3, 5, 9, 17), 0xCF)},
    **{0xDC: ("list", 2, 0), 0xDD: ("list", 4, 0), 0xDE: ("map", 2, 0), 0xDF: ("map", 4, 0)},
}
_MSGPACK_NUMBERS = re.compile(rb"(?:[\0-\x7f\xe0-\xff]|\xcc.|\xcd..|[\xca\xce]....|\xcb.{8}){1,65536}+", re.DOTALL)


Text = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands in the stream for bytes that are not a record. ``salvage`` may still tell whose they were."""

    detail: str
    salvage: object = None
    code: str = "malformed_record"


def parse_json(text: bytes | bytearray) -> Any:
    # Commas and brackets inside strings are nothing, but are told apart only where it matters.
    may_be_too_many = len(text) > _ALWAYS_AFFORDABLE and _excess(*_count_json(text))
    if may_be_too_many and (excess := _excess(*_count_json(_JSON_STRING.sub(b"", text)))):
        return oversized(excess, salvage_json(text[:4096]))
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        fault = f"{error.msg} at " + (f"line {error.lineno}, " if error.lineno > 1 else "") + f"column {error.colno}"
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in text[:4]:
        return Unreadable("UTF-16 or binary; save it as UTF-8")
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        # Python's json module writes NaN and Infinity. Reading them lets validation name the field.
        return pydantic_core.from_json(text, allow_inf_nan=True)
    except ValueError:
        return Unreadable(f"not valid UTF-8 JSON ({fault}); send each record whole", salvage_json(text))


def salvage_json(text: bytes | bytearray) -> object:
    try:
        return pydantic_core.from_json(text.decode(errors="replace"), allow_partial=True)
    except ValueError:
        return None


def parse_msgpack(data: Text) -> Any:
    """``data`` is known to be one whole value. Otherwise its headers could reserve room for values that never come."""
    if len(data) > _ALWAYS_AFFORDABLE and (excess := _excess(*_count_msgpack(data))):
        return oversized(excess, salvage_msgpack(data))
    try:
        return msgpack.unpackb(data)
    except (ValueError, OverflowError) as error:
        fault = str(error) or type(error).__name__
    try:
        salvage = msgpack.unpackb(data, unicode_errors="replace", strict_map_key=False)
    except (ValueError, TypeError, OverflowError):
        salvage = None
    return Unreadable(f"not valid msgpack ({fault}); send maps with UTF-8 strings as keys", salvage)


def count_values(data: Text) -> int:
    """Of msgpack. Parsing holds the interpreter for a time in proportion."""
    return sum(_count_msgpack(data))


def _count_json(text: bytes | bytearray) -> tuple[int, int]:
    return text.count(b",") + text.count(b":") + 1, text.count(b"[") + text.count(b"{")


def _count_msgpack(data: Text) -> tuple[int, int]:
    """Values, and how many of them are containers. Adds up the headers without building anything."""
    values, containers, at = 1, 0, 0
    while at < len(data) and not _excess(values - containers, containers):
        if numbers := _MSGPACK_NUMBERS.match(data, at):  # a plain list of tokens must not cost a step each
            at = numbers.end()
            continue
        kind, size, at = _msgpack_header(data, at)
        if kind == "bytes":
            at += size
        else:
            values, containers = values + size * (2 if kind == "map" else 1), containers + 1
    return values - containers, containers


def _msgpack_header(data: Text, at: int) -> tuple[str, int, int]:
    """What follows a header, how much of it, and where. A library would copy each bin to skip it."""
    first = data[at]
    if 0x80 <= first < 0xC0:
        return (
            "map" if first < 0x90 else "list" if first < 0xA0 else "bytes",
            first & (0x1F if first >= 0xA0 else 0xF),
            at + 1,
        )
    kind, width, fixed = _MSGPACK_HEADERS.get(first, ("bytes", 0, 0))
    return kind, int.from_bytes(data[at + 1 : at + 1 + width], "big") + fixed, at + 1 + width


def _excess(values: int, containers: int) -> str | None:
    if containers > MOST_CONTAINERS:
        return f"too large: it holds more than {MOST_CONTAINERS} lists and objects; {_ARRAY_CURE}"
    if values > MOST_VALUES:
        return f"too large: it holds more than {MOST_VALUES} values and keys; {_ARRAY_CURE}"
    return None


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


def oversized(detail: str, opening: object) -> Unreadable:
    """Only the record's opening was read. Its call and attempt may come later, and it must mask all the same."""
    return Unreadable(detail, {"attempt": None} | opening if isinstance(opening, dict) else None, "record_too_large")


def parse_document(data: bytes, media_type: str) -> Any:
    """A body that is one value."""
    value = _parse_one_msgpack(data) if media_type == MSGPACK else parse_json(data)
    if isinstance(value, Unreadable):
        detail = f"the body is {value.detail}"
        raise (
            TooLarge("body_too_large", detail)
            if value.code == "record_too_large"
            else Invalid("malformed_body", detail)
        )
    return value


def salvage_msgpack(data: bytes | bytearray | memoryview) -> dict[str, Any]:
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
