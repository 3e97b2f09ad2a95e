"""What a client owes the service: word of each call that never got there, so that no rollout seals a call short.

A ``begin`` stands in for a call. It masks the rollout only until the call itself, or a ``cancel``, arrives.
"""

import threading
from collections.abc import Iterable
from typing import Any

from rollstitch.client.connection import Connection
from rollstitch.wire import encoding

Ids = dict[str, Any]  # a record's kind, rollout_id, model_call_id and attempt, as far as it has them
UNDELIVERED = "the push of a call failed, and it was never sent again; push it again, or cancel it"
_PAID_AT_ONCE = 4096


class Debts:
    """Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._events: dict[bytes, None] = {}
        self._lock = threading.Lock()

    def add(self, calls: Iterable[Ids], reason: str) -> None:
        """An event stands in for itself."""
        events = [encoding.pack({"kind": "begin", "reason": reason} | ids) for ids in calls if "rollout_id" in ids]
        with self._lock:
            self._events |= dict.fromkeys(events)

    async def pay(self) -> None:
        while self._events:
            with self._lock:
                events = list(self._events)[:_PAID_AT_ONCE]
            await self._connection.push(b"".join(events))
            with self._lock:
                for event in events:
                    self._events.pop(event, None)
