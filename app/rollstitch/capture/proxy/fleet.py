"""Which upstreams are alive, and which of them gets a rollout's calls."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import aiohttp
from prometheus_client import Gauge
from xxhash import xxh3_64_intdigest

from rollstitch.capture.address import Address

log = logging.getLogger(__name__)

_SECONDS_WHILE_DEAD = 1
_UP = Gauge("rollstitch_upstream_up", "1 if the upstream is alive.", ["upstream"], multiprocess_mode="livemin")


def upstream_of(address: Address, upstreams: Sequence[str]) -> str:
    """Rendezvous hashing: replicas agree in any order, and removing an upstream moves only its own rollouts."""
    return max(upstreams, key=lambda url: xxh3_64_intdigest(f"{url} {address.run} {address.rollout_id}".encode()))


class Fleet:
    """An upstream gets calls until it is found dead. If all are, each keeps its rollouts, as a check can be wrong."""

    def __init__(self, upstreams: Sequence[str]) -> None:
        self._upstreams = list(dict.fromkeys(upstreams))
        self._usable = self._upstreams
        self._is_alive: dict[str, bool] = {}  # of those that have been checked
        self._has_checked = asyncio.Event()
        self._turns = itertools.count()

    async def has_live_upstream(self) -> bool:
        """At the start, it waits to know."""
        await self._has_checked.wait()
        return any(self._is_alive.values())

    def choose(self, address: Address | None) -> str:
        upstreams = self._usable or self._upstreams
        return upstream_of(address, upstreams) if address else upstreams[next(self._turns) % len(upstreams)]

    def has_better_than(self, upstream: str) -> bool:
        return self._is_alive.get(upstream) is False and bool(self._usable)

    def found(self, upstream: str, fault: str | None) -> None:
        was_alive = self._is_alive.get(upstream, True)
        self._is_alive[upstream] = is_alive = fault is None
        _UP.labels(upstream).set(is_alive)
        if is_alive or len(self._is_alive) == len(self._upstreams):
            self._has_checked.set()
        if is_alive != was_alive:
            self._usable = [each for each in self._upstreams if self._is_alive.get(each, True)]
            log.warning("%s is %s", upstream, "back" if is_alive else f"dead: {fault!a}")

    async def watch(self, seconds: float) -> None:
        # A new connection each time, since a call may need one.
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
            await asyncio.gather(*(self._watch_one(session, upstream, seconds) for upstream in self._upstreams))

    async def _watch_one(self, session: aiohttp.ClientSession, upstream: str, seconds: float) -> None:
        while True:
            self.found(upstream, await fault_of(session, f"{upstream}/health", 2 * seconds))
            await asyncio.sleep(seconds if self._is_alive[upstream] else min(seconds, _SECONDS_WHILE_DEAD))


async def fault_of(
    session: aiohttp.ClientSession, url: str, seconds: float, least_fault: int = 500, **options: Any
) -> str | None:
    """By default a 401 or a 404 is no fault: a gateway before an engine may hide its health route."""
    try:
        async with asyncio.timeout(seconds), session.get(url, allow_redirects=False, **options) as reply:
            return f"{url} answered {reply.status}" if reply.status >= least_fault else None
    except TimeoutError:
        return f"{url} did not answer within {seconds:g} seconds"
    except (aiohttp.ClientError, OSError) as error:
        return f"{url} cannot be reached ({error})"
