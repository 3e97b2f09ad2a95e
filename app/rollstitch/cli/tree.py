"""Draws a rollout's calls as a tree. The main line keeps its column; only a side branch is indented."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollstitch.records.trajectory import CallOutcome

_KEPT_AT_EACH_END = 5
_LONGEST_UNFOLDED = 20


@dataclass(frozen=True, slots=True)
class DrawnCall:
    guide: str
    label: str
    disposition: str


def rows(calls: Sequence[CallOutcome]) -> Iterator[DrawnCall]:
    children = _children_main_line_last(calls)
    pending = [(root, "", "○ ") for root in children[None]]
    while pending:
        call, margin, guide = pending.pop()
        yield DrawnCall(guide, call.model_call_id, call.disposition)
        if following := children[call.model_call_id]:
            *branches, main = following
            pending.append((main, margin, margin + "● "))
            pending.extend((branch, margin + "│ ", margin + "├─● ") for branch in reversed(branches))


def _children_main_line_last(calls: Sequence[CallOutcome]) -> dict[str | None, list[CallOutcome]]:
    known = {call.model_call_id for call in calls}
    children: dict[str | None, list[CallOutcome]] = defaultdict(list)
    for call in calls:
        children[call.parent_call_id if call.parent_call_id in known else None].append(call)
    parents_first = list(children[None])
    for call in parents_first:
        parents_first.extend(children[call.model_call_id])
    size: dict[str, int] = {}
    for call in reversed(parents_first):
        size[call.model_call_id] = 1 + sum(size[child.model_call_id] for child in children[call.model_call_id])
    # Following the largest branch keeps the indentation logarithmic, even with a retry at every turn.
    for siblings in children.values():
        siblings.sort(key=lambda call: (call.disposition == "trained", size[call.model_call_id]))
    return children


def folded(drawn: Iterator[DrawnCall]) -> Iterator[DrawnCall]:
    """Replaces the middle of a long unbranched stretch with a count."""
    for (guide, disposition), alike in groupby(drawn, key=lambda row: (row.guide, row.disposition)):
        stretch = list(alike)
        if len(stretch) > _LONGEST_UNFOLDED:
            count = f"{len(stretch) - 2 * _KEPT_AT_EACH_END:,} more calls"
            stretch[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END] = [DrawnCall(guide[:-2] + "⋮ ", count, disposition)]
        yield from stretch
