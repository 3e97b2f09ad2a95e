"""The per-token parts of a reply, gathered flat as they arrive: ids, heads and sampling masks."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import orjson

from rollstitch.capture.engines.errors import Uncapturable
from rollstitch.wire import arrays
from rollstitch.wire.arrays import Array

_ID_PREFIX = "token_id:"


def id_array(name: str, ids: object) -> Array:
    try:
        return arrays.naturals(ids)
    except ValueError as error:
        raise Uncapturable(f"{name} {error}") from None


def spelled_ids(tokens: list[str]) -> list[int] | None:
    """The ids of tokens that are all spelled ``token_id:7``; None if they are text."""
    if not tokens or not tokens[0].startswith(_ID_PREFIX):
        return None if tokens else []
    # One parse of them all is several times faster than int() on each.
    ids: list[int] = orjson.loads("[" + "".join(tokens).replace(_ID_PREFIX, ",")[1:] + "]")
    if len(ids) != len(tokens):
        raise ValueError("some logprob entries spell an id and others do not")
    return ids


@dataclass(slots=True)
class Rows:
    """Row i is the next ``counts[i]`` entries. Values are copied out, so the reply may be changed afterwards."""

    tokens: list[Any] = field(default_factory=list)  # ids, or the strings that an engine wrote for them
    logprobs: list[Any] = field(default_factory=list)  # like tokens; none in a sampling mask
    counts: list[int] = field(default_factory=list)

    def add_row(self, entries: list[Any] | None, token: str | int, logprob: str | int) -> None:
        """For a row of entries that hold their token and their logprob under these keys."""
        if entries:
            self.tokens += [entry[token] for entry in entries]
            self.logprobs += [entry[logprob] for entry in entries]
        self.counts.append(len(entries) if entries else 0)

    def add_entries(self, rows: list[Any], token: str | int, logprob: str | int) -> None:
        for entries in rows:
            self.add_row(entries, token, logprob)

    def add_mappings(self, rows: list[Any]) -> None:
        """For rows that map tokens to logprobs."""
        self.add_ids(rows)
        self.logprobs += chain.from_iterable(map(dict.values, filter(None, rows)))

    def add_ids(self, rows: list[Any]) -> None:
        self.tokens += chain.from_iterable(filter(None, rows))
        self.counts += [len(row) if row else 0 for row in rows]

    def carrier(self, name: str) -> dict[str, Array] | None:
        """In the engine's order, less null logprobs and repeats within a row. None if no entry names an id."""
        tokens = spelled_ids(self.tokens) if self.tokens and isinstance(self.tokens[0], str) else self.tokens
        if not tokens:
            return None
        ids, counts = id_array(name, tokens), np.array(self.counts, np.int32)
        parts = {"ids": ids}
        if self.logprobs:
            parts["logprobs"] = np.fromiter(self.logprobs, np.float64, len(ids))  # null becomes NaN
        row_of = np.arange(len(counts), dtype=np.int64).repeat(counts)
        keys = row_of << 32 | ids
        usable = ~np.isnan(parts["logprobs"]) if self.logprobs else np.ones(len(ids), bool)
        if usable.all() and np.diff(np.sort(keys)).all():
            return parts | {"counts": counts}
        places = usable.nonzero()[0]
        kept = np.sort(places[np.unique(keys[places], return_index=True)[1]])
        counts = np.bincount(row_of[kept], minlength=len(counts)).astype(np.int32)
        return {part: values[kept] for part, values in parts.items()} | {"counts": counts}
