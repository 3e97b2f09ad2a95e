"""Bytes stored when every call carries its full prompt, in three arrival orders.

The figure is the size of the store's files once its rollouts are sealed and its server has stopped, less an
empty store's. The ratio takes off the allowance for each call, then divides by the raw ids and logprobs.
A size is not noisy, so each is measured once.
"""

import math
import random
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import httpx

from benchmarks.checks import require
from benchmarks.command import Options
from benchmarks.process import serving
from benchmarks.report import Row, Target
from benchmarks.sides import ours
from benchmarks.workloads import Rollout, Workload, generate
from rollstitch import AsyncClient
from rollstitch.wire import encoding

TARGET = Target(1.4, 1, at_most=True)
ALLOWANCE_PER_CALL = 400
LEAST_RAW_BYTES = 2_000_000  # so that a part-filled page does not show


async def measure(options: Options) -> AsyncIterator[Row]:
    empty = options.new_store()
    async with ours.connected(empty) as client:
        await client.runs()

    for workload in options.workloads:
        count = math.ceil(LEAST_RAW_BYTES / workload.raw_bytes)
        rollouts = generate(replace(workload, at_once=count), options.seed)
        forward = list(range(workload.turns))
        shuffled = random.Random(options.seed).sample(forward, len(forward))
        for name, order in {"forward": forward, "reverse": forward[::-1], "shuffled": shuffled}.items():
            store = options.new_store()
            await _fill(store, workload, rollouts, order)
            stored = (_size(store) - _size(empty)) / count
            allowance = ALLOWANCE_PER_CALL * workload.turns
            yield Row(
                f"bytes stored, `{workload.name}`, {name}",
                f"{stored / 1e3:,.1f} kB",
                f"{workload.raw_bytes / 1e3:,.1f} kB raw, plus {allowance / 1e3:,.1f} kB",
                (stored - allowance) / workload.raw_bytes,
                TARGET,
            )


async def _fill(store: Path, workload: Workload, rollouts: list[Rollout], order: list[int]) -> None:
    ids, records = ours.fresh_records(rollouts)
    with serving(store) as server:
        # Plain HTTP, because the client would cut each prompt to its new tail.
        async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as http:
            for turn in order:
                body = b"".join(encoding.pack(calls[turn]) for calls in records)
                reply = await http.post("/v1/captures", content=body, headers={"content-type": encoding.MSGPACK})
                require(reply.status_code == httpx.codes.OK, f"rollstitch refused a push: {reply.content[:300]!r}")
        async with AsyncClient(server.url) as client:
            ours.check_trajectories(rollouts, await ours.seal(client, workload, ids))


def _size(store: Path) -> int:
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
