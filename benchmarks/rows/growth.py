"""Seal time at ten times the turns, up to `long` and beyond it.

The larger step is the sharper test, because the fixed cost of a request hides less of the growth.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from benchmarks.command import Options
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides import ours
from benchmarks.timing import Figures, Stopwatch, medians
from benchmarks.workloads import LONG, Rollout, generate
from rollstitch import AsyncClient

TARGET = Target(13, 10, at_most=True)
TURNS = (LONG.turns // 10, LONG.turns, LONG.turns * 10)


async def measure(options: Options) -> AsyncIterator[Row]:
    if LONG not in options.workloads:
        return
    rollouts = {f"{turns:,}": generate(replace(LONG, turns=turns), options.seed)[0] for turns in TURNS}
    async with ours.connected(options.new_store()) as client:
        sides = {turns: partial(_seal, client, rollout) for turns, rollout in rollouts.items()}
        figures = await medians(sides, options.repeats)
    for fewer, more in pairwise(rollouts):
        before, after = figures[fewer]["seal"], figures[more]["seal"]
        name = f"seal `long` at {more} turns, against {fewer}"
        yield Row(name, milliseconds(after), milliseconds(before), after / before, TARGET)


async def _seal(client: AsyncClient, rollout: Rollout) -> Figures:
    rollout_id = await ours.load(client, rollout)
    watch = Stopwatch(1)
    with watch.phase("seal"):
        trajectories = await ours.seal(client, LONG, [rollout_id])
    ours.check_trajectories([rollout], trajectories)
    return watch.figures
