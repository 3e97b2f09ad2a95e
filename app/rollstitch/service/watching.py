"""Wakes whoever waits for a rollout when a commit changes it, on this server or another."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rollstitch.errors import Unavailable
from rollstitch.store.protocol import Key, Store

_FOLLOW_SECONDS = 0.05
_FOLLOW_SHARE = 1 / 50  # of the time, at most, is spent asking the store


class Watch:
    def __init__(self, keys: Iterable[Key]) -> None:
        self.changed = set(keys)  # since they were last looked at
        self.woken = asyncio.Event()

    async def next_changes(self, seconds: float) -> set[Key]:
        """Empty if there was none in that time."""
        if not self.changed:
            self.woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.woken.wait()
        changed, self.changed = self.changed, set()
        return changed


class Watchers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._watches: dict[Key, set[Watch]] = defaultdict(set)
        self._follower: asyncio.Task[None] | None = None

    @contextmanager
    def watch(self, keys: Sequence[Key]) -> Iterator[Watch]:
        watch = Watch(keys)
        for key in keys:
            self._watches[key].add(watch)
        if self._follower is None or self._follower.done():
            self._follower = asyncio.create_task(self._follow_other_servers())
        try:
            yield watch
        finally:
            for key in keys:
                self._watches[key].discard(watch)
                if not self._watches[key]:
                    del self._watches[key]

    def wake(self, keys: Iterable[Key] | None = None) -> None:
        """None is all of them."""
        for key in self._watches if keys is None else keys:
            for watch in self._watches.get(key, ()):
                watch.changed.add(key)
                watch.woken.set()

    async def _follow_other_servers(self) -> None:
        """Reads the store's one list of recent commits, for as long as anybody waits."""
        since, pause = None, _FOLLOW_SECONDS
        while True:
            await asyncio.sleep(pause)
            if not self._watches:
                return
            started = time.process_time()
            try:
                since, keys = await asyncio.to_thread(self._store.changed, since)
            except Unavailable:
                continue
            pause = min(max(_FOLLOW_SECONDS, (time.process_time() - started) / _FOLLOW_SHARE), 0.25)
            self.wake(keys)
