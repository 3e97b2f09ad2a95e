"""What operators watch: liveness, readiness and metrics."""

import asyncio
import math
from dataclasses import dataclass

from prometheus_client import generate_latest
from starlette.responses import Response

from rollstitch.errors import Unavailable
from rollstitch.server.http.access import OPEN, READ
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.routing import Routes
from rollstitch.service.service import Service

routes = Routes()
_LAG_SAMPLE_SECONDS = 0.1


@dataclass
class Health:
    status: str = "ok"


@routes.add("GET", "/healthz", OPEN, reply=Health)
async def healthz(exchange: Exchange) -> Response:
    """The process is alive."""
    return exchange.reply(Health())


@routes.add("GET", "/readyz", OPEN, reply=Health)
async def readyz(exchange: Exchange) -> Response:
    """The store is reachable, writable, and still the one that this server opened."""
    await exchange.request.app.state.probe.result()
    return exchange.reply(Health())


@routes.add("GET", "/metrics", READ, gives=("text/plain",))
async def metrics(exchange: Exchange) -> Response:
    """Prometheus text."""
    text = await exchange.service.workers.run(_exposition, exchange.service)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _exposition(service: Service) -> bytes:
    try:
        service.meters.store_bytes.set(service.store.size())
    except Unavailable:  # the other metrics matter most just then
        service.meters.store_bytes.set(math.nan)
    return generate_latest(service.meters.registry)


class Probe:
    """Tries a write. Anyone may ask, so callers share the one that is under way."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._running: asyncio.Task[None] | None = None

    async def result(self) -> None:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._service.workers.run(self._service.store.probe))
        await asyncio.shield(self._running)


async def watch_event_loop(service: Service) -> None:
    loop = asyncio.get_running_loop()
    while True:
        due = loop.time() + _LAG_SAMPLE_SECONDS
        await asyncio.sleep(_LAG_SAMPLE_SECONDS)
        service.meters.loop_lag.observe(max(loop.time() - due, 0))
