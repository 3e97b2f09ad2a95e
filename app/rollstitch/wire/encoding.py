"""Writes any of our values as msgpack or JSON, whole or as a stream of chunks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any

import msgpack
import msgspec
import numpy as np
import orjson
from pydantic import BaseModel

from rollstitch.wire import arrays

MSGPACK = "application/msgpack"
JSON = "application/json"
NDJSON = "application/x-ndjson"
LARGEST_SOCKET_MESSAGE = 2**20
_SLICE_BYTES = 2**20
_BIN32 = b"\xc6"

Chunk = bytes | memoryview


@dataclass(frozen=True, slots=True)
class LazyList:
    """A list whose items are made while it is written."""

    length: int
    items: Iterable[Any]


class LazyMap(dict[str, Any]):
    """A map that holds lazy values, and so is written one field at a time."""


@dataclass(frozen=True, slots=True)
class Plain:
    """A value whose dataclasses are written as all of their fields. The libraries do that several times as fast."""

    value: Any


def stated_fields(model: BaseModel) -> dict[str, Any]:
    return {name: value for name, value in vars(model).items() if name in model.model_fields_set}


@cache
def _is_its_fields(kind: Any) -> bool:
    return is_dataclass(kind) and not hasattr(kind, "to_wire")


def _plain(value: Any) -> Any:
    if _is_its_fields(value.__class__):
        return vars(value)
    if hasattr(value, "to_wire"):
        return value.to_wire()
    if isinstance(value, BaseModel):
        return stated_fields(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.ndim else array.item()
    raise TypeError(f"{type(value).__name__} has no wire form")


def _for_msgpack(value: Any) -> Any:
    if type(value) is not np.ndarray:
        value = _plain(value)
    return arrays.encode(value) if type(value) is np.ndarray else value


def _for_json(value: Any) -> Any:
    if type(value) is not np.ndarray:
        return _plain(value)
    # Printed as float32, a value would read back as a different float64.
    array = arrays.without_infinity(value).astype(np.float64) if value.dtype.kind == "f" else value
    return orjson.Fragment(orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY))


def pack(value: Any) -> bytes:
    return msgpack.Packer(default=_for_msgpack).pack(value)


def dumps(value: Any, media_type: str = JSON) -> bytes:
    is_plain = type(value) is Plain
    if media_type == MSGPACK:
        return msgspec.msgpack.encode(value.value, enc_hook=_for_msgpack) if is_plain else pack(value)
    lines = orjson.OPT_APPEND_NEWLINE if media_type == NDJSON else 0
    if is_plain:
        return orjson.dumps(value.value, default=_for_json, option=lines)
    return orjson.dumps(value, default=_for_json, option=orjson.OPT_PASSTHROUGH_DATACLASS | lines)


def chunks(value: Any, media_type: str) -> Iterator[Chunk]:
    """``value`` in pieces, so that a lazy list is never whole in memory."""
    binary = media_type == MSGPACK
    if isinstance(value, LazyMap):
        yield msgpack.Packer().pack_map_header(len(value)) if binary else b"{"
        for index, (name, field) in enumerate(value.items()):
            if index and not binary:
                yield b","
            yield pack(name) if binary else dumps(name) + b":"
            yield from chunks(field, media_type)
        yield b"" if binary else b"}"
    elif isinstance(value, LazyList):
        yield msgpack.Packer().pack_array_header(value.length) if binary else b"["
        for index, item in enumerate(value.items):
            if index and not binary:
                yield b","
            yield from chunks(item, media_type)
        yield b"" if binary else b"]"
    elif binary and type(value) is np.ndarray and value.nbytes > _SLICE_BYTES:
        yield from _sliced(value)
    else:
        yield dumps(value, media_type)


class ListInPieces:
    """``{name: [...]}``, for items that become ready a few at a time. Only msgpack needs their number."""

    def __init__(self, name: str, length: int, media_type: str) -> None:
        self._media_type, self._is_binary = media_type, media_type == MSGPACK
        packer = msgpack.Packer()
        binary = packer.pack_map_header(1) + pack(name) + packer.pack_array_header(length)
        self._opening = binary if self._is_binary else b"{%b:[" % dumps(name)

    def add(self, items: Iterable[Any]) -> Iterator[Chunk]:
        for item in items:
            yield self._opening or (b"" if self._is_binary else b",")
            self._opening = b""
            yield from chunks(item, self._media_type)

    def end(self, **json_fields: Any) -> bytes:
        more = b"".join(b",%b:%b" % (dumps(name), dumps(value)) for name, value in json_fields.items())
        return self._opening if self._is_binary else b"%b]%b}" % (self._opening, more)


def _sliced(array: arrays.Array) -> Iterator[Chunk]:
    """An encoded array whose bytes are not copied on the way out. They come last, so only their header is written."""
    encoded = arrays.encode(array)
    data = encoded["data"].cast("B")
    yield pack(encoded | {"data": None})[:-1] + _BIN32 + len(data).to_bytes(4, "big")
    yield from (data[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES))


def stretches(parts: Iterable[Chunk], size: int) -> Iterator[bytes]:
    """The same bytes, ``size`` at a time. The last stretch is shorter, and may be empty."""
    held: list[Chunk] = []
    room = size
    for part in parts:
        while len(part) >= room:
            part = memoryview(part)
            yield b"".join([*held, part[:room]])
            held, part, room = [], part[room:], size
        held.append(part)
        room -= len(part)
    yield b"".join(held)


def field_by_field(value: Any) -> LazyMap:
    return LazyMap(_plain(value))
