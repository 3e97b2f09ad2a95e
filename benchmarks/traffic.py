"""What our client really puts on the wire, recorded in a round of its own so that no timed round pays for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import httpx
import msgpack

from benchmarks.checks import require
from benchmarks.sides import ours
from benchmarks.sides.agents import push_all
from benchmarks.workloads import Rollout, Workload
from rollstitch import AsyncClient
from rollstitch.client.push_socket import PushSocket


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
    with _recording(PushSocket, "push", lambda body, report: (body, len(msgpack.packb(report)))) as push:
        await push_all(client.push, records)
    with _recording(httpx.AsyncClient, "send", lambda request, reply: (request.content, len(reply.content))) as seal:
        await ours.seal(client, workload, ids)
    return {"push": push, "seal": seal}


@contextmanager
def _recording(owner: type, method: str, describe: Callable[[Any, Any], tuple[bytes, int]]) -> Iterator[Traffic]:
    traffic = Traffic()
    in_flight = 0
    send = getattr(owner, method)

    async def recorded_send(sender: Any, request: Any, **options: Any) -> Any:
        nonlocal in_flight
        in_flight += 1
        traffic.most_in_flight = max(traffic.most_in_flight, in_flight)
        reply = await send(sender, request, **options)
        traffic.exchanges.append(describe(request, reply))
        in_flight -= 1
        return reply

    with mock.patch.object(owner, method, recorded_send):
        yield traffic
    require(bool(traffic.exchanges), f"nothing went through {owner.__name__}.{method}; record where the client sends")
