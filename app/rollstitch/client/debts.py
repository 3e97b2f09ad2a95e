"""What a client owes the service: word of each record that never got there, so that no rollout seals a call short.

An event is owed whole. For a capture a ``begin`` is owed, which masks until the call itself, or a ``cancel``, arrives.
"""

from collections.abc import Iterable

from rollstitch.client.connection import Connection
from rollstitch.client.lock import LOCK
from rollstitch.records.stand_in import Ids, stand_in
from rollstitch.wire import encoding

UNDELIVERED = "the push of a call failed, and it was never sent again; push it again, or cancel it"
# A debt that the server could not read would be owed for ever, and it reads at least a MiB.
_LARGEST_EVENT = _PAID_AT_ONCE = 2**19


class Debts:
    """Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._events: dict[bytes, None] = {}

    def add(self, kind: str, ids: Ids, reason: str) -> None:
        self._add(encoding.pack(ids | {"kind": kind, "reason": reason}))

    def add_undelivered(self, records: Iterable[tuple[Ids, bytes]]) -> None:
        """Takes all that failed together. A cancel without the tokens that went with it would unmask its call."""
        records = [(ids, data) for ids, data in records if "rollout_id" in ids]
        captured = {_call_of(ids) for ids, _ in records if "kind" not in ids}
        for ids, data in records:
            if "kind" not in ids:
                self.add("begin", ids, UNDELIVERED)
            elif ids["kind"] != "cancel" or _call_of(ids) not in captured:
                self._add(data if len(data) <= _LARGEST_EVENT else encoding.pack(stand_in(ids)))

    async def pay(self) -> None:
        while self._events:
            events, size = [], 0
            with LOCK:
                for event in self._events:
                    events.append(event)
                    if (size := size + len(event)) >= _PAID_AT_ONCE:
                        break
            await self._connection.push(b"".join(events))
            with LOCK:
                for event in events:
                    self._events.pop(event, None)

    def _add(self, event: bytes) -> None:
        with LOCK:
            self._events[event] = None


def _call_of(ids: Ids) -> tuple[object, ...]:
    return ids["rollout_id"], ids.get("attempt", 0), ids.get("model_call_id")
