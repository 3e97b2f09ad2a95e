"""Liveness probes are answered in time while the server is busy."""

import time
from collections.abc import AsyncIterator, Iterator
from http.client import HTTPConnection

import numpy as np

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, milliseconds
from benchmarks.harness.rounds import Options
from benchmarks.harness.servers import probing, serving
from benchmarks.harness.workloads import LONG, ROUTES, generate, require
from rollstitch import AsyncClient

SECONDS, PROBE_EVERY = 20, 0.01


async def responsiveness(options: Options) -> AsyncIterator[Row]:
    """`/healthz` while `long` and `routes` rollouts are pushed and sealed."""
    for workload in options.chosen(LONG, ROUTES):
        rollouts = generate(workload, options.seed)
        with serving(options.new_store()) as server, probing(_health_checks, server) as latencies:
            async with AsyncClient(server.url) as client:
                deadline = time.monotonic() + options.scaled(SECONDS)
                while time.monotonic() < deadline:
                    await ours.push_and_seal(client, workload, rollouts)
                    await client.delete_run()
        median, p99, slowest = np.percentile(latencies, [50, 99, 100]).tolist()
        shown = f"{milliseconds(p99)} (median {milliseconds(median)}, slowest {milliseconds(slowest)})"
        yield Row(f"p99 of {len(latencies):,} probes under `{workload.name}`", shown, "", p99 * 1e3, targets.HEALTH_P99)


def _health_checks(http: HTTPConnection) -> Iterator[float]:
    """It keeps to a schedule, so a stall counts against every probe that it delays."""
    due = time.perf_counter()
    while True:
        http.request("GET", "/healthz")
        require(b"ok" in http.getresponse().read(), "/healthz did not say ok")
        yield time.perf_counter() - due
        due += PROBE_EVERY
        time.sleep(max(due - time.perf_counter(), 0))
