"""Tells the service what became of each call.

Only ``begin`` can fail a call. Once it is durable, whatever does not follow it masks the rollout, so later failures
are logged and the agent goes on.
"""

import asyncio
import logging
import uuid
from collections.abc import Coroutine
from typing import Any

from cachetools import LRUCache

from rollstitch.capture.address import Address
from rollstitch.capture.settings import CaptureSettings
from rollstitch.client.asynchronous import AsyncClient
from rollstitch.records.errors import Rejected, RollstitchError, Unavailable

log = logging.getLogger("rollstitch.capture")
Json = dict[str, Any]


def cannot_record() -> Unavailable:
    return Unavailable("service_unavailable", "the service cannot record the call, so nothing was generated; try again")


class Clients:
    """A client for each of the most recent runs. Any agent can name a new run, so their number is bounded."""

    def __init__(self, settings: CaptureSettings, token: str | None) -> None:
        self._settings, self._token = settings, token
        self._by_run: LRUCache[str, AsyncClient] = LRUCache(settings.max_runs)
        self._chores: set[asyncio.Task[None]] = set()

    def of(self, run: str) -> AsyncClient:
        settings = self._settings
        if (client := self._by_run.get(run)) is None:
            if len(self._by_run) == settings.max_runs:
                self.later(self._by_run.popitem()[1].close())  # closing waits for its pushes
            client = self._by_run[run] = AsyncClient(
                settings.url, run, token=self._token, retry_seconds=settings.retry_seconds, memory_mb=settings.memory_mb
            )
        return client

    def later(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        while self._chores or self._by_run:
            await asyncio.gather(*self._chores)
            while self._by_run:
                await self._by_run.popitem()[1].close()


class Recorder:
    """Of one call."""

    def __init__(self, clients: Clients, address: Address) -> None:
        self._clients, self.address = clients, address
        self.call_id = f"call_{uuid.uuid4().hex}"
        self._stored = [self.call_id]  # with n > 1, each further choice is a call too

    async def begin(self) -> None:
        """Raises the error for the agent."""
        try:
            await self._push(self._event("begin", self.call_id))
        except Rejected:
            raise
        except Unavailable as error:
            self._warn("cannot begin", error)
            # It may have been stored all the same.
            self.cancel_later("its begin was not acknowledged")
            raise cannot_record() from None
        except RollstitchError as error:
            self._warn("cannot begin", error)
            refusal = RollstitchError(error.code, "the service refused the middleware; check its URL and token")
            refusal.status = 502
            raise refusal from None

    async def capture(self, captures: list[Json]) -> None:
        first, *others = captures
        self._stored += [capture["model_call_id"] for capture in others]
        try:
            # The first choice answers the begin, so it goes last: the rollout is masked until all are in.
            if others:
                await asyncio.gather(*map(self._push, others))
            await self._push(first)
        except Unavailable as error:
            self._clients.later(self.lose(error.detail))  # the agent has waited long enough
        except RollstitchError as error:
            await self.lose(error.detail)

    async def lose(self, reason: str) -> None:
        self._warn("is lost", reason)
        await self._report("lost", [self.call_id], reason)

    async def cancel(self, reason: str) -> None:
        await self._report("cancel", self._stored, reason)

    def cancel_later(self, reason: str) -> None:
        self._clients.later(self.cancel(reason))

    async def _report(self, kind: str, call_ids: list[str], reason: str) -> None:
        try:
            await asyncio.gather(*(self._push(self._event(kind, id_) | {"reason": reason}) for id_ in call_ids))
        except RollstitchError as error:
            self._warn(f"has no {kind} on record", error)

    async def _push(self, record: Json) -> None:
        await self._clients.of(self.address.run).push(record)

    def _event(self, kind: str, call_id: str) -> Json:
        address = self.address
        return {"kind": kind, "rollout_id": address.rollout_id, "model_call_id": call_id, "attempt": address.attempt}

    def _warn(self, what: str, cause: object) -> None:
        log.warning("%s/%s/%s %s: %a", self.address.run, self.address.rollout_id, self.call_id, what, str(cause))
