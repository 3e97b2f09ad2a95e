"""Finds the calls that an ``exclude`` filter names. A token is searched once, however many prompts hold it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from rollstitch.errors import Invalid
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call, Note
from rollstitch.ledger.tree import Segment, find_tokens
from rollstitch.records.requests import Exclude
from rollstitch.wire.arrays import INT32, TOKEN_BYTES

Decode = Callable[[list[int]], str]
# How many of the given tokens it takes to hold a match, if they hold one.
Search = Callable[[bytearray], int | None]


def combined(*filters: Exclude | None) -> Exclude:
    given = [one for one in filters if one]
    return Exclude(
        call_ids=[call_id for one in given for call_id in one.get("call_ids", ())],
        models=[model for one in given for model in one.get("models", ())],
        prompt_contains=[needle for one in given for needle in one.get("prompt_contains", ())],
    )


def check_searchable(exclude: Exclude | None, decode: Decode | None) -> None:
    if exclude and decode is None and any(isinstance(needle, str) for needle in exclude.get("prompt_contains", ())):
        raise Invalid(
            "tokenizer_needed",
            "exclude.prompt_contains holds text, which needs a tokenizer; serve with --tokenizer, or send token ids",
        )


def excluded_calls(ledger: Ledger, exclude: Exclude, decode: Decode | None) -> list[str]:
    check_searchable(exclude, decode)
    call_ids, models = set(exclude.get("call_ids", ())), set(exclude.get("models", ()))
    needles = exclude.get("prompt_contains", [])
    matches = _Matches(needles, decode) if needles else None
    entries: list[Call | Note] = [*ledger.calls.values(), *ledger.notes["cancel"].values()]
    excluded = {entry.id for entry in entries if entry.id in call_ids or entry.fields.get("model") in models}
    if matches:
        calls = ledger.calls.values()
        excluded.update(c.id for c in calls if matches.first_end(c.segment, c.prompt_length) <= c.prompt_length)
    return sorted(excluded)


class _Matches:
    def __init__(self, needles: list[str | list[int]], decode: Decode | None) -> None:
        texts = [needle for needle in needles if isinstance(needle, str)]
        self._searches: list[Search] = [
            partial(_search_ids, np.array(needle, INT32).tobytes()) for needle in needles if not isinstance(needle, str)
        ]
        if texts and decode:
            self._searches.append(partial(_search_texts, texts, decode))
        # A match may begin before its segment does. No token is shorter than a byte.
        self._overlap = max(len(needle.encode() if isinstance(needle, str) else needle) for needle in needles)
        self._ends: dict[Segment, float] = {}

    def first_end(self, segment: Segment, length: int) -> float:
        """Where the first match on this path ends; infinity if there is none."""
        segment = segment.holding(length)
        unsearched = []
        above: Segment | None = segment
        while above is not None and above not in self._ends:
            unsearched.append(above)
            above = above.parent
        for next_down in reversed(unsearched):
            inherited = self._ends[next_down.parent] if next_down.parent else math.inf
            self._ends[next_down] = inherited if inherited <= next_down.start else self._search(next_down)
        return self._ends[segment]

    def _search(self, segment: Segment) -> float:
        start = max(segment.start - self._overlap, 0)
        tokens = segment.read(start, segment.start + len(segment.tokens) // TOKEN_BYTES)
        return min((start + end for search in self._searches if (end := search(tokens)) is not None), default=math.inf)


def _search_ids(needle: bytes, tokens: bytearray) -> int | None:
    at = find_tokens(tokens, needle)
    return None if at < 0 else at + len(needle) // TOKEN_BYTES


def _search_texts(texts: list[str], decode: Decode, tokens: bytearray) -> int | None:
    """Searches decoded text, because the same words tokenize differently in different surroundings."""
    ids = np.frombuffer(tokens, INT32).tolist()

    def holds_one(count: int) -> bool:
        decoded = decode(ids[:count])
        return any(text in decoded for text in texts)

    return bisect_left(range(len(ids)), True, key=holds_one) if holds_one(len(ids)) else None
