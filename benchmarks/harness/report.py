"""Rows, their verdicts, and the Markdown table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.targets import NO_FAULTS, Target

Cells = Sequence[str]
"""A line of a table that has no targets. The first is its heading."""
COLUMNS = ("Measure", "Ours", "Peer or baseline", "Ratio", "Must reach", "Goal", "Met")


@dataclass(frozen=True, slots=True)
class Row:
    measure: str
    ours: str
    peer: str = ""
    value: float | None = None  # what the target bounds; without it there is no verdict
    target: Target | None = None

    @property
    def missed(self) -> bool:
        return bool(self.target and self.value is not None and not self.target.reached(self.value, self.target.must))

    def cells(self) -> Cells:
        value, target = self.value, self.target
        if value is None or target is None:
            return self.measure, self.ours, self.peer, "", "", "", ""
        ratio = f"{value:,.{2 if value >= 0.1 else 3}f}x" if target.unit == "x" else ""
        is_at_goal = target.goal is not None and target.reached(value, target.goal)
        verdict = "**no**" if self.missed else "yes, and the goal" if is_at_goal else "yes"
        return self.measure, self.ours, self.peer, ratio, *map(target.describe, (target.must, target.goal)), verdict


def fault_row(name: str, counts: Mapping[str, int], work: Sequence[str], faults: Sequence[str]) -> Row:
    done, found = (", ".join(f"{counts[each]:,} {each}" for each in names) for names in (work, faults))
    return Row(f"{name}: {done}", found, "", sum(counts[each] for each in faults), NO_FAULTS)


class Table:
    """Prints each line as soon as it is measured."""

    def __init__(self) -> None:
        self.missed: list[str] = []
        self._has_heading = False

    def add(self, line: Row | Cells) -> None:
        if isinstance(line, Row):
            if not self._has_heading:
                self.add(COLUMNS)
            if line.missed:
                self.missed.append(line.measure)
            line = line.cells()
        print(f"| {' | '.join(line)} |", flush=True)
        if not self._has_heading:
            self._has_heading = True
            self.add(["---"] * len(line))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.1 else 0}f} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{int(size < 1e8)}f} MB"
