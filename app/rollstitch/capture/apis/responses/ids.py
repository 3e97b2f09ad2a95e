"""An output item's id names its response and its place there, so that no table of items is needed."""

import re
from typing import NamedTuple

_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_KINDS = {"rs": "reasoning", "msg": "message", "fc": "function_call", "ctc": "function_call"}
_ID = re.compile(r"(rs|msg|fc|ctc)_([0-9]{1,6})_(.+)")


class Place(NamedTuple):
    response_id: str
    kind: str  # of the capture's item, to which a free-form call is a function's
    number: int  # among the items of that kind


def item_id(response_id: str, kind: str, number: int) -> str:
    return f"{_PREFIXES[kind]}_{number}_{response_id}"


def place_of(item_id: str | None) -> Place | None:
    """None for an id that was not made here."""
    match = _ID.fullmatch(item_id or "")
    return Place(match[3], _KINDS[match[1]], int(match[2])) if match else None
