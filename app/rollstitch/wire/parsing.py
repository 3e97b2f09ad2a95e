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
MOST_VALUES = 2**24
_VALUES_A_CONTAINER = 4
_ALWAYS_AFFORDABLE = MOST_VALUES // (_VALUES_A_CONTAINER + 1)  # bytes
_ARRAY_CURE = "send arrays in msgpack's binary form, and many records as a stream"
MSGPACK_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MSGPACK_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_MSGPACK_NUMBERS = re.compile(rb"(?:[\0-\x7f\xe0-\xff]|\xcc.|\xcd..|[\xca\xce]....|\xcb.{8}){1,65536}+", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands in the stream for bytes that are not a record. ``salvage`` may still tell whose they were."""

    detail: str
    salvage: object = None
    code: str = "malformed_record"


def parse_json(text: bytes | bytearray) -> Any:
    if len(text) > _ALWAYS_AFFORDABLE:
        containers = text.count(b"[") + text.count(b"{")
        if text.count(b",") + _VALUES_A_CONTAINER * containers > MOST_VALUES:
            return _too_many_values(salvage_json(text[:4096]))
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
        return Unreadable(f"not valid UTF-8 JSON ({fault}); send each record whole", salvage_json(text))


def salvage_json(text: bytes | bytearray) -> object:
    try:
        return pydantic_core.from_json(text.decode(errors="replace"), allow_partial=True)
    except ValueError:
        return None


def parse_msgpack(data: bytes | bytearray | memoryview) -> Any:
    """``data`` is known to be one whole value. Otherwise its headers could reserve room for values that never come."""
    if len(data) > _ALWAYS_AFFORDABLE and _lists_too_many(data):
        return _too_many_values(salvage_msgpack(data))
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
        if data[at] in MSGPACK_LISTS:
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
    return oversized(f"too large: it lists more than {MOST_VALUES} values; {_ARRAY_CURE}", salvage)


def oversized(detail: str, opening: object) -> Unreadable:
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
