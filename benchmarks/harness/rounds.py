"""A figure is the median of the rounds after a warm-up, and the sides take turns within each round."""

import asyncio
import gc
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.workloads import Workload

Figures = dict[str, float]
Round = Callable[[], Awaitable[Figures]]
"""One side's turn: prepares under fresh rollout ids, measures, then checks the result."""


@dataclass(frozen=True, slots=True)
class Options:
    directory: Path
    repeats: int
    seed: int
    scale: float
    workloads: list[str] | None  # None is all of them

    def new_store(self) -> Path:
        """An empty directory, on the same disk for every side."""
        return Path(tempfile.mkdtemp(dir=self.directory))

    def scaled(self, size: int) -> int:
        return max(round(size * self.scale), 1)

    def chosen(self, *workloads: Workload) -> list[Workload]:
        return [each for each in workloads if self.workloads is None or each.name in self.workloads]


def fresh_ids(count: int) -> list[str]:
    prefix = uuid.uuid4().hex[:8]
    return [f"{prefix}-{index}" for index in range(count)]


async def push_all(push: Callable[[Any], Awaitable[None]], rollouts: Iterable[Iterable[Any]]) -> None:
    """The push pattern of every side: rollouts run at once, and each awaits its calls one after another."""

    async def agent(records: Iterable[Any]) -> None:
        for record in records:
            await push(record)

    await asyncio.gather(*map(agent, rollouts))


def timed(job: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = job(*arguments)
    return time.perf_counter() - started, result


class Stopwatch:
    """Seconds per rollout, by phase."""

    def __init__(self, rollouts: int) -> None:
        self.figures: Figures = {}
        self._rollouts = rollouts

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        # All sides share this process; frozen, one's prepared inputs do not slow another's collections.
        gc.collect()
        gc.freeze()
        started = time.perf_counter()
        try:
            yield
            self.figures[name] = (time.perf_counter() - started) / self._rollouts
        finally:
            gc.unfreeze()


async def medians(sides: Mapping[str, Round], repeats: int) -> dict[str, Figures]:
    for warm_up in sides.values():
        await warm_up()
    seen: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in sides}
    order = list(sides)
    for _ in range(repeats):
        for name in order:
            for figure, value in (await sides[name]()).items():
                seen[name][figure].append(value)
        order.reverse()  # so that no side always runs in the same one's wake
    return {name: {figure: statistics.median(values) for figure, values in seen[name].items()} for name in sides}
