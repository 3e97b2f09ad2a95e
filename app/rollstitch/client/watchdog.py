"""Tells a frozen service from a slow answer: while one is late, the service must keep answering a probe.

Time is counted in ticks of the running loop, so a caller that blocks its own loop does not blame the service.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

Answer = TypeVar("Answer")
_LATE_TICKS, _PATIENT_TICKS = 2, 8


class Frozen(Exception):
    pass


class Watchdog:
    """For one event loop."""

    def __init__(self, is_alive: Callable[[], Coroutine[Any, Any, bool]], patience_seconds: float) -> None:
        self._is_alive, self._tick_seconds = is_alive, patience_seconds / _PATIENT_TICKS
        self._silences: dict[asyncio.Timeout, int] = {}  # of each wait: the ticks since a sign of life
        self._timer: asyncio.TimerHandle | None = None
        self._probe: asyncio.Task[None] | None = None

    async def wait(self, answer: Awaitable[Answer], seconds: float) -> Answer:
        """Raises `Frozen`, or after ``seconds`` `TimeoutError`."""
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)
        self._silences[limit := asyncio.timeout(seconds)] = 0
        try:
            async with limit:
                return await answer
        except TimeoutError:
            if self._silences[limit] > _PATIENT_TICKS:
                raise Frozen("it took the request, but has stopped answering") from None
            raise
        finally:
            del self._silences[limit]
            if self._probe and not self._silences:
                self._probe.cancel()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick) if self._silences else None
        for limit in self._silences:
            self._silences[limit] += 1
            if self._silences[limit] > _PATIENT_TICKS and not limit.expired():
                limit.reschedule(0)
        if max(self._silences.values(), default=0) >= _LATE_TICKS and (not self._probe or self._probe.done()):
            self._probe = asyncio.create_task(self._ask())

    async def _ask(self) -> None:
        if await self._is_alive():
            self._silences = dict.fromkeys(self._silences, 0)
