"""Canonical JSON: the bytes that `standard` writes. `canonical` writes the same bytes, much faster."""

import json
from dataclasses import is_dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

import orjson

from rollstitch.evidence.schema import parts


def standard(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def canonical(value: Any) -> bytes:
    """``value`` is made of the schema's types."""
    return orjson.dumps(value, default=_spelled, option=orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)


@cache
def cell_types(kind: type) -> dict[str, type]:
    return {name: _cell_type(hint) for name, hint in get_type_hints(kind).items()}


def _cell_type(hint: Any) -> type:
    while arguments := get_args(hint):
        hint = type(arguments[0]) if get_origin(hint) is Literal else arguments[0]
    return object if is_dataclass(hint) else hint


def _spelled(value: Any) -> dict[str, Any]:
    types = cell_types(value.__class__)
    return {name: _floats(part) if types[name] is float else part for name, part in parts(value).items()}


def _floats(value: Any) -> orjson.Fragment:
    # The two writers agree on digits, and differ only in when and how they write an exponent.
    text = orjson.dumps(value)
    return orjson.Fragment(standard(value) if b"e" in text or b"0.0000" in text else text)
