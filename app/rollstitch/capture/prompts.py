"""Parses only what a reply's prompt adds to the rollout's last one. Its ids are most of a long chat's reply."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from rollstitch.capture.address import Address
from rollstitch.wire.arrays import Array, naturals

LONG_BYTES = 4096  # a shorter list is not worth remembering
_NAME = "prompt_token_ids"
_OPENING = b'"prompt_token_ids":['
_MARK = "\0ids"


class _Known(NamedTuple):
    length: int  # of its text
    digest: bytes
    ids: Array


class Prompts:
    def __init__(self, memory_bytes: int) -> None:
        self._known: LRUCache[tuple[str, str, bytes], _Known] = LRUCache(
            memory_bytes, lambda known: min(known.ids.nbytes, memory_bytes)
        )

    def read(self, address: Address, data: bytes, read: Callable[[Any], None]) -> Any:
        """Returns the parsed JSON, once ``read`` has had it. A long prompt is an array for that, and then its text."""
        start = data.find(_OPENING) + len(_OPENING)
        end = data.find(b"]", start) if start >= len(_OPENING) else start
        if end - start > LONG_BYTES and (ids := self._ids(address, memoryview(data)[start:end])) is not None:
            event = orjson.loads(b"".join([data[: start - 1], orjson.dumps(_MARK), data[end + 1 :]]))
            if holder := _holder_of_mark(event):
                holder[_NAME] = ids
                read(event)
                holder[_NAME] = orjson.Fragment(data[start - 1 : end + 1])
                return event
        read(event := orjson.loads(data))
        return event

    def _ids(self, address: Address, text: memoryview) -> Array | None:
        """Of ``1,22,333``. None for anything else, which the reader has the words for."""
        key = address.run, address.rollout_id, xxh3_128_digest(text[:LONG_BYTES])  # a sub-agent's starts otherwise
        known = self._known.get(key)
        try:
            if known and _starts_with(text, known):
                # The 0 stands for the known ids, so that what follows them is judged as it would be in place.
                added = naturals(orjson.loads(b"".join([b"[0", text[known.length :], b"]"])))[1:]
                ids = np.concatenate([known.ids, added])
            else:
                ids = naturals(orjson.loads(b"".join([b"[", text, b"]"])))
        except ValueError:
            return None
        if not len(ids):
            return None
        self._known[key] = _Known(len(text), xxh3_128_digest(text), ids)
        return ids


def _starts_with(text: memoryview, known: _Known) -> bool:
    ends_with_an_id = bytes(text[known.length : known.length + 1]) in (b"", b",")
    return ends_with_an_id and xxh3_128_digest(text[: known.length]) == known.digest


def _holder_of_mark(event: Any) -> Any:
    """None if the list was not the prompt of the reply or of a choice."""
    choices = event.get("choices") if isinstance(event, dict) else None
    holders = [event, *choices] if isinstance(choices, list) else [event]
    return next((each for each in holders if isinstance(each, dict) and each.get(_NAME) == _MARK), None)
