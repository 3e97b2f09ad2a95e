"""Keeps one engine's profiles. Calls that need the same one at once share one round of probes."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache

from rollstitch.capture.address import Address
from rollstitch.capture.asking import Unanswered
from rollstitch.capture.engines.profile import Kind, Profile
from rollstitch.errors import BadGateway, Unavailable

log = logging.getLogger(__name__)
Learn = Callable[[], Coroutine[Any, Any, Profile]]

QUIET_SECONDS = 10  # no engine restarts faster, so one that has answered since is the same process
REFRESH_SECONDS = 300  # a URL can also pass to another engine without a pause
_PROBE_SECONDS = 120
_MOST_KINDS = 1024
_BAD_KEY = (401, 403)
_BAD_CALL = (*_BAD_KEY, 404, 405, 501)  # the agent's own call meets these too, and gets them in the engine's words


class NotReached(Exception):
    """A request was not sent, as its upstream is dead. It is to be prepared anew, for one that is alive."""


@dataclass(slots=True)
class _Known:
    profile: Profile
    since: float = field(default_factory=time.monotonic)


class Upstream:
    """``url`` is None for the engine whose process this is."""

    def __init__(self, url: str | None) -> None:
        self.url, self._can_restart = url, url is not None
        self._known: LRUCache[Kind, _Known] = LRUCache(_MOST_KINDS)
        self._last_known: LRUCache[Kind, Profile] = LRUCache(_MOST_KINDS)  # even if the engine may have restarted
        self._learning: dict[Kind, asyncio.Task[Profile | Unanswered]] = {}
        self._answered_at = 0.0

    def answered(self) -> None:
        self._forget_if_quiet()
        self._answered_at = time.monotonic()

    def failed(self) -> None:
        if self._can_restart:
            self._known.clear()

    async def profile(self, kind: Kind, learn: Learn) -> Profile:
        self._forget_if_quiet()
        if known := self._known.get(kind):
            if self._can_restart and time.monotonic() - known.since > REFRESH_SECONDS:
                known.since = time.monotonic()
                self._start(kind, learn)
            return known.profile
        while True:
            is_own = kind not in self._learning
            outcome = await asyncio.shield(self._start(kind, learn))
            if isinstance(outcome, Profile):
                return outcome
            if is_own or outcome.status not in _BAD_KEY:  # another agent's key says nothing of this one's
                return self._after_failed_probe(kind, outcome.status)

    async def close(self) -> None:
        tasks = list(self._learning.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _after_failed_probe(self, kind: Kind, status: int) -> Profile:
        """Other defaults would change the policy in mid-run. Old ones stay true, as each request states them."""
        if last := self._last_known.get(kind):
            return replace(last, mode=None, adds_grammar=last.adds_grammar or None)
        if status in _BAD_CALL:
            return Profile()
        error = BadGateway if status == 502 else Unavailable
        detail = f"the engine's sampling defaults are unknown, as a probe got {status}; try again"
        return Profile(refusal=error("probe_failed", detail))

    def _forget_if_quiet(self) -> None:
        if self._can_restart and time.monotonic() - self._answered_at > QUIET_SECONDS:
            self._known.clear()

    def _start(self, kind: Kind, learn: Learn) -> asyncio.Task[Profile | Unanswered]:
        if kind not in self._learning:
            self._learning[kind] = asyncio.create_task(self._learn(kind, learn))
        return self._learning[kind]

    async def _learn(self, kind: Kind, learn: Learn) -> Profile | Unanswered:
        try:
            profile = await asyncio.wait_for(learn(), _PROBE_SECONDS)
        except (Unanswered, TimeoutError) as error:
            log.warning("the engine's settings are unknown, as a probe failed: %a", error)
            return error if isinstance(error, Unanswered) else Unanswered(kind.path, 504, "it timed out")
        finally:
            del self._learning[kind]
        self.answered()
        self._known[kind], self._last_known[kind] = _Known(profile), profile
        return profile


class Upstreams:
    def __init__(self, url_for: Callable[[Address], str] | None) -> None:
        self._url_for = url_for
        self._by_url: dict[str | None, Upstream] = {}

    def of(self, address: Address) -> Upstream:
        """The one that gets this rollout's calls now."""
        url = self._url_for(address) if self._url_for else None
        return self._by_url.get(url) or self._by_url.setdefault(url, Upstream(url))

    async def close(self) -> None:
        for upstream in self._by_url.values():
            await upstream.close()
