"""Plain httpx and the floor server, replaying our client's traffic: its bodies, reply sizes and overlap."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from benchmarks.checks import require
from benchmarks.process import running
from benchmarks.timing import Figures, Round, Stopwatch
from benchmarks.traffic import Traffic


@asynccontextmanager
async def replaying(phases: Mapping[str, Traffic], rollouts: int, store: Path) -> AsyncIterator[Round]:
    log = store / "log"

    async def replay() -> Figures:
        watch = Stopwatch(rollouts)
        for phase, traffic in phases.items():
            stored = log.stat().st_size
            waiting = iter(traffic.exchanges)
            with watch.phase(phase):
                received = await asyncio.gather(*(_exchange(http, waiting) for _ in range(traffic.most_in_flight)))
            require(log.stat().st_size - stored == traffic.sent_bytes, "the floor stored other than it was sent")
            require(sum(received) == traffic.received_bytes, "the floor sent back other than it was asked for")
        return watch.figures

    with running("benchmarks.floor_server", str(log)) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as http:
            yield replay


async def _exchange(http: httpx.AsyncClient, waiting: Iterator[tuple[bytes, int]]) -> int:
    """Takes requests until none is left, and returns the bytes received."""
    received = 0
    for body, reply_size in waiting:
        received += len((await http.post(f"/{reply_size}", content=body)).content)
    return received
