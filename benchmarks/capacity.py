"""Server memory with thousands of `agent` rollouts open at once: `python -m benchmarks.capacity`.

Every rollout takes its first turn, then every one its second, and so on, which is the worst order for the cache.
Then all are sealed, checked and retired. Exits with 1 if the server's peak reaches 500 MB.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.footprint import scratch_store, used_bytes
from benchmarks.process import serving
from benchmarks.sides.ours import check_trajectories
from benchmarks.workloads import AGENT, Rollout, generate
from rollstitch import AsyncClient

MOST_BYTES = 500e6
PUSHES_IN_FLIGHT = 256
SEALED_AT_ONCE = 64

Named = list[tuple[str, Rollout]]


def named(prefix: str, count: int, rollouts: list[Rollout]) -> Named:
    """Ids share their tokens, which spares this process's memory. The server shares nothing between rollouts."""
    return list(zip((f"{prefix}-{number}" for number in range(count)), cycle(rollouts), strict=False))


def _interleaved_deltas(rollouts: Named) -> Iterator[dict[str, Any]]:
    for turn in range(AGENT.turns):
        for rollout_id, rollout in rollouts:
            record = rollout.calls[turn].record(rollout_id)
            if turn:
                base = rollout.calls[turn - 1]
                record["prompt_base"] = {"model_call_id": base.id, "length": base.end}
                record["prompt_token_ids"] = record["prompt_token_ids"][base.end :]
            yield record


async def push_interleaved(client: AsyncClient, rollouts: Named) -> None:
    records = _interleaved_deltas(rollouts)

    async def keep_pushing() -> None:
        for record in records:
            await client.push(record)

    await asyncio.gather(*(keep_pushing() for _ in range(min(PUSHES_IN_FLIGHT, len(rollouts)))))


async def consume(client: AsyncClient, rollouts: Named) -> None:
    for start in range(0, len(rollouts), SEALED_AT_ONCE):
        ids, expected = zip(*rollouts[start : start + SEALED_AT_ONCE], strict=True)
        trajectories = await client.seal_batch(ids)
        check_trajectories(list(expected), trajectories)
        await client.retire(*trajectories)


async def _measure(count: int, store: Path) -> int:
    rollouts = named("r", count, generate(AGENT, seed=0))
    with serving(store) as server:
        async with AsyncClient(server.url) as client:
            started = time.perf_counter()
            await push_interleaved(client, rollouts)
            seconds, calls = time.perf_counter() - started, count * AGENT.turns
            print(f"pushed {calls:,} calls of {count:,} rollouts: {calls / seconds:,.0f} calls/s")
            print(f"peak memory with all open: {server.peak_memory() / 1e6:.0f} MB")
            print(f"stored: {used_bytes(store) / count / 1e3:.0f} KB an open rollout", flush=True)
            started = time.perf_counter()
            await consume(client, rollouts)
            print(f"sealed, checked and retired: {count / (time.perf_counter() - started):,.0f} rollouts/s")
            print(f"stored: {used_bytes(store) / count / 1e3:.1f} KB a retired rollout")
            print(f"peak memory in all: {server.peak_memory() / 1e6:.0f} MB")
            return server.peak_memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=4096, help="default: 4096")
    flags = parser.parse_args()
    with scratch_store() as store:
        sys.exit(asyncio.run(_measure(flags.rollouts, store)) >= MOST_BYTES)
