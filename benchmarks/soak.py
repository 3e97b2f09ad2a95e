"""Memory and disk over many steps that push, seal and retire `agent` rollouts: `python -m benchmarks.soak`.

Exits with 1 unless both level off. Over the second half, peak memory may rise by a twentieth, and the disk by a
twentieth of the arrays that passed through it: each retired rollout keeps its public record and its calls' digests.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from benchmarks.capacity import consume, named, push_interleaved
from benchmarks.footprint import file_bytes, scratch_store
from benchmarks.process import serving
from benchmarks.report import table_line
from benchmarks.workloads import AGENT, generate
from rollstitch import AsyncClient

ROLLOUTS_A_STEP = 128
ALLOWED_GROWTH = 0.05


async def _levels_off(steps: int, store: Path) -> bool:
    rollouts, readings = generate(AGENT, seed=0), []
    print(table_line(["Rollouts retired", "Peak memory", "Disk"]), table_line(["---"] * 3), sep="\n")
    with serving(store) as server:
        async with AsyncClient(server.url) as client:
            for step in range(1, steps + 1):
                batch = named(f"step{step}", ROLLOUTS_A_STEP, rollouts)
                await push_interleaved(client, batch)
                await consume(client, batch)
                readings.append((server.peak_memory(), file_bytes(store)))
                if step % max(steps // 8, 1) == 0:
                    sizes = (f"{size / 1e6:.0f} MB" for size in readings[-1])
                    print(table_line([f"{step * ROLLOUTS_A_STEP:,}", *sizes]), flush=True)
    (early_memory, early_disk), (memory, disk) = readings[-1 - steps // 2], readings[-1]
    memory_growth, kept = memory / early_memory - 1, (disk - early_disk) / (steps // 2 * ROLLOUTS_A_STEP)
    print(f"\nsecond half: memory {memory_growth:+.1%}; disk {kept / 1e3:+.1f} KB a retired rollout")
    return memory_growth <= ALLOWED_GROWTH and kept <= ALLOWED_GROWTH * AGENT.raw_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24, help=f"of {ROLLOUTS_A_STEP} rollouts (default: 24)")
    flags = parser.parse_args()
    if flags.steps < 2:
        parser.error("--steps must be 2 or more")
    with scratch_store() as store:
        sys.exit(not asyncio.run(_levels_off(flags.steps, store)))
