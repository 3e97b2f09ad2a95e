"""A figure is the median of the rounds after a warm-up, and the sides take turns within each round."""

import gc
import statistics
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

Figures = dict[str, float]
Round = Callable[[], Awaitable[Figures]]
"""One side's turn: prepares under fresh rollout ids, measures, then checks the result."""


def fresh_ids(count: int) -> list[str]:
    prefix = uuid.uuid4().hex[:8]
    return [f"{prefix}-{index}" for index in range(count)]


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
