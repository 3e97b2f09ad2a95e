"""An output item's id names its response, so that no table of items is needed."""

import re

_PREFIXES = {"reasoning": "rs", "message": "msg"}  # any other item is a call
_ID = re.compile(r"(?:rs|msg|fc)_[0-9]+_(.+)")


def item_id(response_id: str, item_type: str, number: int) -> str:
    """``number`` counts the response's earlier items of that type, or its earlier calls of any."""
    return f"{_PREFIXES.get(item_type, 'fc')}_{number}_{response_id}"


def response_id_in(item_id: object) -> str | None:
    """None for an id that was not made here."""
    return match[1] if isinstance(item_id, str) and (match := _ID.fullmatch(item_id)) else None
