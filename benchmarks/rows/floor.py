"""Push and seal of `heads` and `routes`, as a multiple of the time to move and sync the same bytes."""

from collections.abc import AsyncIterator
from functools import partial

from benchmarks import traffic
from benchmarks.command import Options
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides import floor, ours
from benchmarks.timing import medians
from benchmarks.workloads import HEADS, ROUTES, generate

TARGETS = {"push": Target(5, 2, at_most=True), "seal": Target(3, 1.5, at_most=True)}


async def measure(options: Options) -> AsyncIterator[Row]:
    for workload in options.workloads:
        if workload not in (HEADS, ROUTES):
            continue
        rollouts = generate(workload, options.seed)
        async with ours.connected(options.new_store()) as client:
            phases = await traffic.record(client, workload, rollouts)
            async with floor.replaying(phases, len(rollouts), options.new_store()) as replay:
                sides = {"ours": partial(ours.push_and_seal, client, workload, rollouts), "floor": replay}
                figures = await medians(sides, options.repeats)
        for phase, moved in phases.items():
            our_time, floor_time = figures["ours"][phase], figures["floor"][phase]
            megabytes = (moved.sent_bytes + moved.received_bytes) / len(rollouts) / 1e6
            yield Row(
                f"{phase} `{workload.name}`, against plain HTTP",
                milliseconds(our_time),
                f"{milliseconds(floor_time)} for {megabytes:.1f} MB",
                our_time / floor_time,
                TARGETS[phase],
            )
