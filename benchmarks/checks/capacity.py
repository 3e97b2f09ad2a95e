"""Memory and disk with many `agent` rollouts: all at once, and step after step."""

from collections.abc import AsyncIterator

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, megabytes
from benchmarks.harness.rounds import Options, Stopwatch
from benchmarks.harness.servers import file_bytes, serving, used_bytes
from benchmarks.harness.workloads import AGENT, generate
from rollstitch import AsyncClient

ROLLOUTS_A_STEP = 128


async def capacity(options: Options) -> AsyncIterator[Row]:
    """4,096 rollouts open at once, pushed turn by turn. Then all are sealed, checked and retired."""
    size, store = options.scaled(4096), options.new_store()
    rollouts, watch = ours.named(size, generate(AGENT, options.seed)), Stopwatch(size)
    with serving(store) as server:
        async with AsyncClient(server.url) as client:
            with watch.phase("push"):
                await ours.push_interleaved(client, rollouts, range(AGENT.turns))
            yield Row(f"pushing {size:,} rollouts", f"{AGENT.turns / watch.figures['push']:,.0f} calls/s")
            yield Row("stored for an open rollout", f"{used_bytes(store) / size / 1e3:.0f} kB")
            yield Row("peak memory with all open", megabytes(server.peak_memory()))
            with watch.phase("consume"):
                await ours.consume(client, rollouts)
        yield Row("sealing, checking and retiring", f"{1 / watch.figures['consume']:,.0f} rollouts/s")
        yield Row("stored for a retired rollout", f"{used_bytes(store) / size / 1e3:.1f} kB")
        peak = server.peak_memory()
    yield Row("peak memory in all", megabytes(peak), "", peak / 1e6, targets.CAPACITY)


async def soak(options: Options) -> AsyncIterator[Row]:
    """24 steps that each push, seal and retire 128 rollouts. Memory and disk must level off in the second half.

    The disk's growth is a share of the arrays that passed through it: each retired rollout keeps its public record
    and its calls' digests.
    """
    half, store, rollouts, readings = options.scaled(12), options.new_store(), generate(AGENT, options.seed), []
    with serving(store) as server:
        async with AsyncClient(server.url) as client:
            for _ in range(2 * half):
                step = ours.named(ROLLOUTS_A_STEP, rollouts)
                await ours.push_interleaved(client, step, range(AGENT.turns))
                await ours.consume(client, step)
                readings.append((server.peak_memory(), file_bytes(store)))
    (early_memory, early_disk), (memory, disk), retired = readings[half - 1], readings[-1], half * ROLLOUTS_A_STEP
    when, kept = f"after {2 * retired:,} rollouts, against {retired:,}", (disk - early_disk) / retired
    growth = 100 * (memory / early_memory - 1)
    yield Row(f"peak memory {when}", megabytes(memory), megabytes(early_memory), growth, targets.SOAK)
    yield Row(f"disk {when}", megabytes(disk), megabytes(early_disk), 100 * kept / AGENT.raw_bytes, targets.SOAK)
