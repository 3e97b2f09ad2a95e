"""Seal of `drift` as a forest, against `agent` as one chain, in time for each byte of the reply."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from benchmarks import traffic
from benchmarks.command import Options
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides import ours
from benchmarks.timing import medians
from benchmarks.workloads import AGENT, DRIFT, generate

TARGET = Target(2, 1.2, at_most=True)


async def measure(options: Options) -> AsyncIterator[Row]:
    if DRIFT not in options.workloads:
        return
    sides, megabytes = {}, {}
    async with ours.connected(options.new_store()) as client:
        for workload in (DRIFT, replace(AGENT, at_once=DRIFT.at_once)):
            rollouts = generate(workload, options.seed)
            phases = await traffic.record(client, workload, rollouts)
            megabytes[workload.name] = phases["seal"].received_bytes / len(rollouts) / 1e6
            sides[workload.name] = partial(ours.push_and_seal, client, workload, rollouts)
        figures = await medians(sides, options.repeats)
    drift, agent = (figures[name]["seal"] / megabytes[name] for name in (DRIFT.name, AGENT.name))
    yield Row(
        "seal `drift`, against `agent`",
        f"{milliseconds(drift)} a MB",
        f"{milliseconds(agent)} a MB",
        drift / agent,
        TARGET,
    )
