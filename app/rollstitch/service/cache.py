"""Recent rollouts, within a byte budget. A thread borrows those it works on, so no two ever hold the same one."""

import threading
from collections.abc import Collection, Iterable

from cachetools import LRUCache

from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import Key


class RolloutCache:
    def __init__(self, most_bytes: int) -> None:
        # A rollout larger than the whole cache still stays while it is in use, or each push would replay its log.
        self._kept: LRUCache[Key, Rollout] = LRUCache(most_bytes, lambda rollout: min(rollout.size, most_bytes))
        self._borrowed: set[Key] = set()
        self._returned = threading.Condition()

    def borrow(self, keys: Collection[Key]) -> list[Rollout]:
        """Waits until all are free. One that is not kept comes empty, and has yet to catch up with the store."""
        with self._returned:
            self._returned.wait_for(lambda: self._borrowed.isdisjoint(keys))
            self._borrowed.update(keys)
            return [self._kept.pop(key) if key in self._kept else Rollout(key) for key in keys]

    def give_back(self, keys: Collection[Key], saved: Iterable[Rollout]) -> None:
        """Only the ``saved`` are kept, so that the cache never holds what the store does not."""
        with self._returned:
            self._borrowed.difference_update(keys)
            self._returned.notify_all()
            for rollout in saved:
                if rollout.head and rollout.head.state != "retired":
                    self._kept[rollout.key] = rollout
