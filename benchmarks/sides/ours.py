"""rollstitch as its users run it: the public client, over HTTP, to a durable server in another process.

The client is given full prompts, so finding each one's new tail is timed. A seal is the rollout's first.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks.checks import check, require
from benchmarks.process import serving
from benchmarks.sides.agents import push_all
from benchmarks.timing import Figures, Stopwatch, fresh_ids
from benchmarks.workloads import Rollout, Workload
from rollstitch import AsyncClient, Trajectory


@asynccontextmanager
async def connected(store: Path) -> AsyncIterator[AsyncClient]:
    with serving(store) as server:
        async with AsyncClient(server.url) as client:
            yield client


def fresh_records(rollouts: list[Rollout]) -> tuple[list[str], list[list[dict[str, Any]]]]:
    """A new id for each rollout, and its records under that id."""
    ids = fresh_ids(len(rollouts))
    return ids, [[call.record(id_) for call in rollout.calls] for id_, rollout in zip(ids, rollouts, strict=True)]


async def push_and_seal(client: AsyncClient, workload: Workload, rollouts: list[Rollout]) -> Figures:
    ids, records = fresh_records(rollouts)
    watch = Stopwatch(len(rollouts))
    with watch.phase("push"):
        await push_all(client.push, records)
    with watch.phase("seal"):
        trajectories = await seal(client, workload, ids)
    check_trajectories(rollouts, trajectories)
    return watch.figures


async def seal(client: AsyncClient, workload: Workload, ids: list[str]) -> list[Trajectory]:
    mode = "forest" if workload.drift_every else "single"
    if workload.sealed_as_batch:
        return await client.seal_batch([{"rollout_id": id_, "reward": 1.0} for id_ in ids], mode=mode)
    return [await client.seal(id_, reward=1.0, mode=mode) for id_ in ids]


async def load(client: AsyncClient, rollout: Rollout) -> str:
    """Stores a rollout quickly, as deltas, for the rows that do not measure the push. Returns its id."""
    (rollout_id,), (records,) = fresh_records([rollout])
    for base, record in zip(rollout.calls, records[1:], strict=False):
        record["prompt_base"] = {"model_call_id": base.id, "length": base.end}
        record["prompt_token_ids"] = record["prompt_token_ids"][base.end :]
    report = await client.push_many(records)
    require(report.accepted == len(records), f"rollstitch refused records: {report.rejected[:1]}")
    return rollout_id


def check_trajectories(rollouts: list[Rollout], trajectories: list[Trajectory]) -> None:
    for trajectory in trajectories:
        require(not trajectory.mask_sample, f"rollstitch masked {trajectory.rollout_id}: {trajectory.mask_reasons}")
    check("rollstitch", rollouts, [trajectory.samples for trajectory in trajectories])
