"""Rows, their verdicts, and the Markdown table. A row without a peer's figure gets no verdict."""

from collections.abc import Sequence
from dataclasses import dataclass

COLUMNS = ("Measure", "Ours", "Peer or baseline", "Ratio", "Must reach", "Goal", "Met")


@dataclass(frozen=True, slots=True)
class Target:
    must: float
    goal: float
    at_most: bool = False
    unit: str = "x"

    def reached(self, value: float, bound: float) -> bool:
        return value <= bound if self.at_most else value >= bound

    def describe(self, bound: float) -> str:
        return f"{'within ' if self.at_most else ''}{bound:,g}{self.unit}"


@dataclass(frozen=True, slots=True)
class Row:
    measure: str
    ours: str
    peer: str
    value: float | None  # what the target bounds
    target: Target

    @property
    def missed(self) -> bool:
        return self.value is not None and not self.target.reached(self.value, self.target.must)

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not judged"
        if self.missed:
            return "**no**"
        return "yes, and the goal" if self.target.reached(self.value, self.target.goal) else "yes"

    def cells(self) -> tuple[str, ...]:
        ratio = f"{self.value:,.2f}x" if self.value is not None and self.target.unit == "x" else ""
        bounds = map(self.target.describe, (self.target.must, self.target.goal))
        return (self.measure, self.ours, self.peer, ratio, *bounds, self.verdict)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.1 else 0}f} ms"


def table_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head() -> str:
    return f"{table_line(COLUMNS)}\n{table_line(['---'] * len(COLUMNS))}"
