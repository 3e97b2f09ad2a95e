"""Rollouts that branch, or carry large optional fields."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, megabytes, milliseconds
from benchmarks.harness.rounds import Options, medians
from benchmarks.harness.workloads import AGENT, DRIFT, HEADS, ROUTES, generate
from benchmarks.peers import bare


async def forest(options: Options) -> AsyncIterator[Row]:
    """The seal of `drift` as a forest, against `agent` as one chain, in time for each byte of the reply."""
    sides, reply_mb = {}, {}
    async with ours.connected(options.new_store()) as client:
        for workload in (DRIFT, replace(AGENT, at_once=DRIFT.at_once)):
            rollouts = generate(workload, options.seed)
            phases = await bare.record(client, workload, rollouts)
            reply_mb[workload.name] = phases["seal"].received_bytes / len(rollouts) / 1e6
            sides[workload.name] = partial(ours.push_and_seal, client, workload, rollouts)
        figures = await medians(sides, options.repeats)
    drift, agent = (figures[name]["seal"] / reply_mb[name] for name in (DRIFT.name, AGENT.name))
    yield Row(
        "seal `drift`, against `agent`",
        f"{milliseconds(drift)} a MB",
        f"{milliseconds(agent)} a MB",
        drift / agent,
        targets.FOREST,
    )


async def fields(options: Options) -> AsyncIterator[Row]:
    """Push and seal of `heads` and `routes`, against moving and syncing the same bytes."""
    for workload in options.chosen(HEADS, ROUTES):
        rollouts = generate(workload, options.seed)
        async with ours.connected(options.new_store()) as client:
            phases = await bare.record(client, workload, rollouts)
            async with bare.replaying(phases, len(rollouts), options.new_store()) as replay:
                sides = {"ours": partial(ours.push_and_seal, client, workload, rollouts), "bare": replay}
                figures = await medians(sides, options.repeats)
        for phase, moved in phases.items():
            our_time, bare_time = figures["ours"][phase], figures["bare"][phase]
            size = (moved.sent_bytes + moved.received_bytes) / len(rollouts)
            yield Row(
                f"{phase} `{workload.name}`, against plain HTTP",
                milliseconds(our_time),
                f"{milliseconds(bare_time)} for {megabytes(size)}",
                our_time / bare_time,
                targets.FIELDS[phase],
            )
