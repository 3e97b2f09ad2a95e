"""Holds seals until their calls have arrived. A commit wakes one, which then looks only at what is new."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollstitch.assembly.lack import Lack, lack_of
from rollstitch.errors import Unavailable
from rollstitch.ledger.ledger import WHOLE_LOG, Need, NeedsWholeLog
from rollstitch.records.requests import Facts
from rollstitch.service.rollout import Rollout
from rollstitch.service.service import Service
from rollstitch.service.snapshots import Look
from rollstitch.service.writer import Operation

_PAUSE_AN_ENTRY = 1e-5  # seconds after a look at a whole log, so that a run of those cannot take the writer


class Awaited(NamedTuple):
    lack: Lack
    epoch: int
    log_length: int
    entries_read: int


@dataclass(slots=True)
class Await(Operation[Awaited | None]):
    """None once the look need wait no longer."""

    look: Look
    last: Awaited | None = None

    def need(self) -> Need:
        return Need(since=self.last.log_length) if self.last else WHOLE_LOG

    def apply(self, rollout: Rollout) -> Awaited | None:
        (head, _), ledger = self.look.checked(rollout), rollout.ledger
        if head.state != "open":
            return None
        if self.last and (lack := self.last.lack.after(ledger.since(self.last.log_length))):
            return Awaited(lack, rollout.epoch, ledger.length, 0)
        if ledger.start:
            raise NeedsWholeLog
        lack = lack_of(ledger, self.look.facts or Facts())
        return Awaited(lack, rollout.epoch, ledger.length, ledger.length) if lack else None


async def once_complete(service: Service, looks: Sequence[Look], seconds: float) -> AsyncGenerator[list[Look], None]:
    """Gives each look once its calls have arrived, once it would be refused, or at the deadline."""
    waiting, deadline = {look.key: Await(look.key, look) for look in looks}, time.monotonic() + seconds
    with service.watchers.watch(list(waiting)) as watch:
        while waiting and (remaining := deadline - time.monotonic()) > 0:
            checks = [waiting[key] for key in await watch.next_changes(remaining) if key in waiting]
            ready, entries_read = [], 0
            for check, result in zip(checks, await service.writer.run_all(checks, is_counted=False), strict=True):
                if isinstance(result, Awaited):
                    check.last, check.look.epoch = result, result.epoch
                    entries_read += result.entries_read
                else:
                    ready.append(waiting.pop(check.key).look)
            if ready:
                yield ready
            if waiting and service.is_stopping:  # sealing now would mask a rollout for a call that may yet arrive
                raise Unavailable("stopping", "the server is stopping; send this again")
            await asyncio.sleep(min(entries_read * _PAUSE_AN_ENTRY, remaining))
    if waiting:
        yield [check.look for check in waiting.values()]
