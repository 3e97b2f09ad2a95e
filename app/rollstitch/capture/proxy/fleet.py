"""Which upstreams are alive, and which of them gets a rollout's calls."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

import aiohttp
from cachetools import LRUCache
from prometheus_client import Gauge
from xxhash import xxh3_64_intdigest

from rollstitch.capture.address import Address

log = logging.getLogger(__name__)

_MOST_MOVED = 100_000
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
        self._moved: LRUCache[tuple[str, str], str] = LRUCache(_MOST_MOVED)
        self._turns = itertools.count()

    @property
    def has_live_upstream(self) -> bool:
        return any(self._is_alive.values())

    def choose(self, address: Address | None) -> str:
        """A rollout that had to move stays where it went, as that engine now has its prefix cached."""
        if address is None:
            upstreams = self._usable or self._upstreams
            return upstreams[next(self._turns) % len(upstreams)]
        rollout = address.run, address.rollout_id
        upstream = self._moved.get(rollout) or upstream_of(address, self._upstreams)
        if self.has_better_than(upstream):
            upstream = self._moved[rollout] = upstream_of(address, self._usable)
        return upstream

    def has_better_than(self, upstream: str) -> bool:
        return self._is_alive.get(upstream) is False and bool(self._usable)

    def found(self, upstream: str, fault: str | None) -> None:
        was_alive = self._is_alive.get(upstream, True)
        self._is_alive[upstream] = is_alive = fault is None
        _UP.labels(upstream).set(is_alive)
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
    session: aiohttp.ClientSession, url: str, seconds: float, proxy: str | None = None, least_fault: int = 500
) -> str | None:
    """By default a 401 or a 404 is no fault: a gateway before an engine may hide its health route."""
    try:
        async with asyncio.timeout(seconds), session.get(url, allow_redirects=False, proxy=proxy) as reply:
            return f"{url} answered {reply.status}" if reply.status >= least_fault else None
    except TimeoutError:
        return f"{url} did not answer within {seconds:g} seconds"
    except (aiohttp.ClientError, OSError) as error:
        return f"{url} cannot be reached ({error})"
