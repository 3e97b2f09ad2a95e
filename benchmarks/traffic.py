"""What our client really puts on the wire, recorded in a round of its own so that no timed round pays for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import httpx

from benchmarks.checks import require
from benchmarks.sides import ours
from benchmarks.sides.agents import push_all
from benchmarks.workloads import Rollout, Workload
from rollstitch import AsyncClient


@dataclass(slots=True)
class Traffic:
    exchanges: list[tuple[bytes, int]] = field(default_factory=list)  # a request's body, its reply's size
    most_in_flight: int = 0

    @property
    def sent_bytes(self) -> int:
        return sum(len(body) for body, _ in self.exchanges)

    @property
    def received_bytes(self) -> int:
        return sum(size for _, size in self.exchanges)


async def record(client: AsyncClient, workload: Workload, rollouts: list[Rollout]) -> dict[str, Traffic]:
    """The traffic of one round, by phase."""
    ids, records = ours.fresh_records(rollouts)
    with _recording() as push:
        await push_all(client.push, records)
    with _recording() as seal:
        await ours.seal(client, workload, ids)
    return {"push": push, "seal": seal}


@contextmanager
def _recording() -> Iterator[Traffic]:
    traffic = Traffic()
    in_flight = 0
    send = httpx.AsyncClient.send

    async def recorded_send(http: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
        nonlocal in_flight
        in_flight += 1
        traffic.most_in_flight = max(traffic.most_in_flight, in_flight)
        reply = await send(http, request, **options)
        traffic.exchanges.append((request.content, len(await reply.aread())))
        in_flight -= 1
        return reply

    with mock.patch.object(httpx.AsyncClient, "send", recorded_send):
        yield traffic
    require(bool(traffic.exchanges), "no request went through httpx.AsyncClient.send; record where the client sends")
