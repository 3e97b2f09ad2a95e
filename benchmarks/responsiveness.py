"""`/healthz` while `long` and `routes` rollouts are pushed and sealed: `python -m benchmarks.responsiveness`.

The probe has its own process, so that it times the server and not the busy client. It keeps to a schedule, so a stall
counts against every probe that it delays. Exits with 1 if a p99 reaches 50 ms.
"""

import argparse
import asyncio
import multiprocessing
import sys
import time
from http.client import HTTPConnection
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.checks import require
from benchmarks.footprint import scratch_store
from benchmarks.process import serving
from benchmarks.report import milliseconds, table_line
from benchmarks.sides.ours import push_and_seal
from benchmarks.workloads import LONG, ROUTES, Workload, generate
from rollstitch import AsyncClient

SLOWEST_P99 = 0.05
PROBE_EVERY = 0.01


def _probe(url: str, parent: Connection) -> None:
    http, latencies = HTTPConnection(url.removeprefix("http://")), []
    parent.send("ready")
    due = time.perf_counter()
    while not parent.poll():
        http.request("GET", "/healthz")
        require(b"ok" in http.getresponse().read(), "/healthz did not say ok")
        latencies.append(time.perf_counter() - due)
        due += PROBE_EVERY
        time.sleep(max(due - time.perf_counter(), 0))
    parent.send(latencies)


async def _latencies_under(workload: Workload, seconds: float) -> list[float]:
    rollouts, context = generate(workload, seed=0), multiprocessing.get_context("spawn")
    with scratch_store() as store, serving(store) as server:
        ours, theirs = context.Pipe()
        context.Process(target=_probe, args=(server.url, theirs), daemon=True).start()
        theirs.close()
        ours.recv()
        async with AsyncClient(server.url) as client:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                await push_and_seal(client, workload, rollouts)
                await client.delete_run()
        ours.send("stop")
        return ours.recv()


def _main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each workload (default: 20)")
    seconds, slowest = parser.parse_args().seconds, 0.0
    print(table_line(["Workload", "Probes", "p50", "p99", "Slowest"]), table_line(["---"] * 5), sep="\n")
    for workload in (LONG, ROUTES):
        latencies = asyncio.run(_latencies_under(workload, seconds))
        figures = np.percentile(latencies, [50, 99, 100])
        print(table_line([f"`{workload.name}`", f"{len(latencies):,}", *map(milliseconds, figures)]), flush=True)
        slowest = max(slowest, figures[1])
    return bool(slowest >= SLOWEST_P99)


if __name__ == "__main__":
    sys.exit(_main())
