"""Stitches a sample's routed experts together. Row i is for input position i, so it depends on i + 1 tokens.

The rows that produced a call's tokens come from that call. Any other row comes from a call of the same model that
computed the same prefix: the chain's if it has the row, else the first by id.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter

import numpy as np

from rollstitch.ledger.log import Call, Payload
from rollstitch.ledger.tree import Segment
from rollstitch.records.experts import gaps_in, narrowed
from rollstitch.records.media import shared_length
from rollstitch.wire.arrays import Array

Rows = tuple[Call, int, int]  # a call, and a half-open range of positions that it has rows for


def first_row(call: Call) -> int:
    return call.fields.get("routed_experts_start") or 0


def rows_of(call: Call, payload: Payload) -> Array | None:
    """The call's rows from `first_row` on, without a filler; None if it has none that fit its tokens."""
    if payload.routed_experts is None:
        return None
    experts, needed = payload.routed_experts.experts, call.length - 1 - first_row(call)
    return experts[:needed] if needed > 0 and len(experts) in (needed, needed + 1) else None


def _model(call: Call) -> str | None:
    return call.fields.get("model")


class RouteStitcher:
    def __init__(self, captured: Iterable[Call], payloads: Mapping[Call, Payload]) -> None:
        self._payloads = payloads
        # By model and segment, then by first position, then by id: a sample looks only at what overlaps it.
        self._offers: dict[tuple[str | None, Segment], dict[int, list[Rows]]] = {}
        for call in sorted(captured, key=attrgetter("id")):
            if "routed_experts" in call.carried:
                for segment, start, stop in call.segment.pieces(first_row(call), call.length - 1):
                    self._offers.setdefault((_model(call), segment), {}).setdefault(start, []).append(
                        (call, start, stop)
                    )
        self._starts = {place: sorted(offers) for place, offers in self._offers.items()}
        self._latest: dict[Call, Array] = {}  # the last sample's routes, which its child's sample starts from

    def stitch(self, path: list[Call], training: list[Call]) -> Array | None:
        """[T-1, layers, k] for the chain ``path``, which ends with the calls that train; None if there is a gap."""
        leaf, trains = path[-1], set(training)
        inherited = self._latest.get(path[-2]) if len(path) > 1 and _model(path[-2]) == _model(leaf) else None
        lenders = (c for c in path if c in trains or _model(c) == _model(leaf)) if inherited is None else training
        held = {call: rows for call in lenders if (rows := self._rows(call)) is not None}
        if leaf not in held:
            return None
        dtype = np.result_type(*{rows.dtype for rows in held.values()})
        canvas = _Canvas(np.empty((leaf.length - 1, *held[leaf].shape[1:]), dtype))
        for call, rows in held.items():
            canvas.fill(rows, first_row(call), max(first_row(call), call.prompt_length - 1), call.length - 1)
        # Another call's prefill may disagree with the decoding that chose these tokens, so it cannot stand in.
        if any(canvas.lacks(call.prompt_length - 1, call.length - 1) for call in training):
            return None
        if inherited is not None:
            canvas.fill(inherited, 0, 0, len(inherited))
        same_chain = ((call, first_row(call), call.prompt_length - 1) for call in held)
        for call, start, stop in chain(same_chain, self._beside(leaf)):
            if canvas.lacks(start, stop) and (rows := self._rows(call)) is not None:
                canvas.fill(rows, first_row(call), start, stop)
            if not canvas.missing:
                self._latest = {leaf: narrowed(canvas.experts)}
                return self._latest[leaf]
        return None

    def _rows(self, call: Call) -> Array | None:
        return rows_of(call, self._payloads[call]) if "routed_experts" in call.carried else None

    def _beside(self, leaf: Call) -> Iterator[Rows]:
        overlapping = [
            zip(self._offers[place][start], repeat(end))
            for segment, _, end in leaf.segment.pieces(0, leaf.length - 1)
            if (starts := self._starts.get(place := (_model(leaf), segment)))
            for start in starts[: bisect_left(starts, end)]
        ]
        media = leaf.media
        for (call, start, stop), end in heapq.merge(*overlapping, key=lambda offer: offer[0][0].id):
            yield call, start, shared_length(media, call.media, min(stop, end))


class _Canvas:
    def __init__(self, experts: Array) -> None:
        self.experts = experts
        self.missing = len(experts)
        self._filled = bytearray(len(experts))

    def lacks(self, start: int, stop: int) -> bool:
        return self._filled.find(0, start, stop) >= 0

    def fill(self, rows: Array, first: int, start: int, stop: int) -> None:
        """Copies the rows of ``start:stop`` that are still lacking and are no gap."""
        if rows.shape[1:] != self.experts.shape[1:]:
            return
        if not np.can_cast(rows.dtype, self.experts.dtype):
            self.experts = self.experts.astype(np.result_type(rows.dtype, self.experts.dtype))
        filled = np.frombuffer(self._filled, np.bool_)[start:stop]
        source, wanted = rows[start - first : stop - first], ~filled
        wanted &= ~gaps_in(source)
        count = int(np.count_nonzero(wanted))
        where = slice(None) if count == len(wanted) else wanted
        self.experts[start:stop][where] = source[where]
        filled |= wanted
        self.missing -= count
