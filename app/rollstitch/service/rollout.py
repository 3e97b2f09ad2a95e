"""A rollout in memory: what the store held when it was last read, and the changes made since."""

import time

from rollstitch.errors import Gone, NotFound
from rollstitch.ledger.head import Head
from rollstitch.ledger.ledger import Ledger
from rollstitch.store.protocol import Change, Key, Seen, Stored

_OVERHEAD = 3000  # bytes of Python objects in an empty rollout, for the cache's account


class _RisingClock:
    """Never repeats itself, so its readings serve as names, and keep the order in which they were taken."""

    def __init__(self, nanoseconds_a_tick: int) -> None:
        self._tick = nanoseconds_a_tick
        self._last = 0

    def __call__(self) -> int:
        self._last = max(self._last + 1, time.time_ns() // self._tick)
        return self._last


_new_epoch, _microseconds = _RisingClock(1), _RisingClock(1000)


class Rollout:
    __slots__ = ("_head_changed", "_record", "_standing", "epoch", "head", "key", "ledger", "seen")

    def __init__(self, key: Key) -> None:
        self.key = key
        self.seen = Seen()
        self.epoch = 0
        self.head: Head | None = None
        self.ledger = Ledger()
        self._head_changed = False
        self._record: bytes | None = None
        self._standing: dict[str, int] = {}  # as the store has it

    @property
    def size(self) -> int:
        return _OVERHEAD + self.ledger.size + self.ledger.tree.memory

    def catch_up(self, stored: Stored | None) -> None:
        epoch, revision = stored[:2] if stored else (0, 0)
        if epoch == self.seen.epoch and revision == self.seen.revision:
            return
        if epoch != self.epoch:
            self.epoch, self.ledger = epoch, Ledger()
        self.head = Head.read(stored.head) if stored else None
        if stored and self.head:
            self.ledger.replay(stored.entries)
            self.ledger.frozen = self.head.state != "open"
            self.ledger.retired = self.head.state == "retired"
            self.ledger.corrupt |= self.head.damaged
        self._standing = self.head.standing() if self.head else {}
        self.seen = Seen(epoch, revision, len(self.ledger.entries))

    def existing(self) -> Head:
        if self.head is None:
            raise not_found(self.key)
        return self.head

    def with_arrays(self) -> Head:
        head = self.existing()
        if head.state == "retired":
            raise Gone("rollout_retired", f"rollout {self.key.rollout_id} is retired; only its public record is left")
        return head

    def start(self, attempt: int) -> Head:
        """Opens the rollout, and discards whatever it held."""
        self.head = Head(attempt, _microseconds())
        self.replace_log(Ledger())
        self._record = b""
        return self.head

    def replace_log(self, ledger: Ledger) -> None:
        self.epoch, self.ledger = _new_epoch(), ledger
        self._head_changed = True

    def delete(self) -> None:
        self.epoch, self.head, self.ledger = 0, None, Ledger()

    def save_head(self, record: bytes | None = None) -> None:
        self._head_changed = True
        self._record = record or self._record

    def take_change(self) -> Change | None:
        """What must be committed. The rollout then counts as saved, so drop it if the commit fails."""
        seen, rows = self.seen, self.ledger.unsaved
        filing = self.head.filing() if self.head and self._head_changed else None
        record, self._record, self._head_changed = self._record, None, False
        if not rows and filing is None and self.epoch == seen.epoch:
            return None
        self.ledger.unsaved = []
        self.seen = Seen(self.epoch, seen.revision + 1, len(self.ledger.entries)) if self.epoch else Seen()
        change = Change(self.key, seen, self.epoch, rows, filing, record)
        if filing or not self.head:
            self._count_standing(change)
        if calls := sum([row.payload is not None for row in rows]):
            change.activity["calls"] = calls
        return change

    def _count_standing(self, change: Change) -> None:
        before, after = self._standing, self.head.standing() if self.head else {}
        self._standing = after
        change.totals = {name: d for name in before | after if (d := after.get(name, 0) - before.get(name, 0))}
        # Discarding a sealed rollout lowers the totals, but does not undo the history of its seal.
        is_history = "sealed" in after
        change.activity = {name: amount for name, amount in change.totals.items() if is_history or name == "open"}


def not_found(key: Key) -> NotFound:
    return NotFound("rollout_not_found", f"run {key.run} has no rollout {key.rollout_id}; check the id and ?run=")
