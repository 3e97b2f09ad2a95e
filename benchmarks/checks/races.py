"""Pushes race a seal, across two replicas on a Redis Cluster of three nodes.

Every acknowledged capture must be in the snapshot, every other refused as too late, and both replicas must then
give the same snapshot.
"""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from benchmarks.harness.report import Row, fault_row
from benchmarks.harness.rounds import Options
from benchmarks.harness.servers import replicas_of
from benchmarks.harness.workloads import Call, Rollout, Workload, generate
from rollstitch import AsyncClient, Trajectory
from rollstitch.wire import encoding

WORKLOAD = Workload("races", turns=8, first_prompt=128, generated=16, added=16, at_once=2)
FAULTS = ("acknowledged but missing", "refused but present", "refused for another reason", "snapshots that differ")
FIGURES = ("rollouts", "sealed between their pushes", "captures acknowledged", "captures refused")
_SPREAD = 0.02  # seconds within which a rollout's requests start


async def race(store: str, rollouts: int, seed: int = 0) -> Counter[str]:
    figures, chance, numbers = Counter[str](), random.Random(seed), iter(range(rollouts))

    async def racer(clients: Sequence[AsyncClient], rollout: Rollout) -> None:
        for number in numbers:
            figures.update(await _race_once(clients, f"r{number}", rollout, chance))

    async with replicas_of(store, 2) as (_, clients):
        await asyncio.gather(*(racer(clients, rollout) for rollout in generate(WORKLOAD, seed)))
    return figures


async def _race_once(
    clients: Sequence[AsyncClient], rollout_id: str, rollout: Rollout, chance: random.Random
) -> dict[str, int]:
    async def some_client() -> AsyncClient:
        await asyncio.sleep(chance.uniform(0, _SPREAD))
        return chance.choice(clients)

    async def refusal_of(call: Call) -> str | None:
        # A request of its own, since the client would queue one rollout's pushes behind each other.
        report = await (await some_client()).connection.push(encoding.pack(call.record(rollout_id)))
        return None if report["accepted"] or report["duplicates"] else report["rejected"][0]["code"]

    async def seal() -> Trajectory:
        return await (await some_client()).seal(rollout_id)

    sealed, *refusals = await asyncio.gather(seal(), *map(refusal_of, rollout.calls))
    acknowledged = {call.id for call, refusal in zip(rollout.calls, refusals, strict=True) if refusal is None}
    again = [await client.trajectory(rollout_id) for client in clients]
    return {
        "rollouts": 1,
        "sealed between their pushes": int(0 < len(acknowledged) < len(refusals)),
        "captures acknowledged": len(acknowledged),
        "captures refused": len(refusals) - len(acknowledged),
        "acknowledged but missing": len(acknowledged - _calls(sealed)),
        "refused but present": len(_calls(sealed) - acknowledged),
        "refused for another reason": sum(refusal not in (None, "rollout_sealed") for refusal in refusals),
        "snapshots that differ": sum((t.snapshot_id, _calls(t)) != (sealed.snapshot_id, _calls(sealed)) for t in again),
    }


def _calls(trajectory: Trajectory) -> set[str]:
    return {call.model_call_id for call in trajectory.calls}


async def races(options: Options) -> AsyncIterator[Row]:
    """The pushes of 1,000 rollouts race their seals, across two replicas."""
    from benchmarks.harness.redis import cluster  # here, because `race` itself needs no Redis

    with cluster(options.new_store()) as redis:
        figures = await race(redis.url, options.scaled(1000), options.seed)
    yield fault_row("on a cluster", figures, FIGURES, FAULTS)
