"""The Redis store against the embedded one. Both sync every write to the same disk. Needs `redis-server`.

redis  push and seal of `short`, `agent` and `long`; a ratio is how many times as long Redis takes
"""

from collections.abc import AsyncIterator
from functools import partial

from benchmarks.command import Options, main
from benchmarks.redis_servers import one_server
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides import ours
from benchmarks.timing import medians
from benchmarks.workloads import AGENT, LONG, SHORT, generate

TARGET = Target(2, 1.2, at_most=True)


async def measure(options: Options) -> AsyncIterator[Row]:
    for workload in options.workloads:
        rollouts = generate(workload, options.seed)
        with one_server(options.new_store()) as redis:
            async with ours.connected(redis.url) as on_redis, ours.connected(options.new_store()) as embedded:
                clients = {"redis": on_redis, "embedded": embedded}
                sides = {name: partial(ours.push_and_seal, each, workload, rollouts) for name, each in clients.items()}
                figures = await medians(sides, options.repeats)
        for phase in ("push", "seal"):
            time, baseline = figures["redis"][phase], figures["embedded"][phase]
            name = f"{phase} `{workload.name}` on Redis, against the embedded store"
            yield Row(name, milliseconds(time), milliseconds(baseline), time / baseline, TARGET)


if __name__ == "__main__":
    main(__doc__, {"redis": measure}, [SHORT, AGENT, LONG])
