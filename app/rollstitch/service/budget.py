"""One budget for the bytes in flight, in both directions and on every transport.

An upload past the budget is refused, since its bytes are already on their way. A reply waits for room before it is
built, and replies get only half and sockets a quarter, so that neither can keep out the pushes. Whoever holds bytes
while its caller does nothing is given up: soon if others are short of room, and otherwise after a while.
"""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from rollstitch.errors import Overloaded

Result = TypeVar("Result")
_PATIENCE_SECONDS, _PATIENCE_WHEN_SHORT = 120, 5
_PROGRESS_BYTES = 2**16  # an upload that gains less counts as stalled


class Budget:
    def __init__(self, most_bytes: int) -> None:
        self.most = most_bytes
        self.uploads = 0
        self.replies = 0
        self.sockets = 0
        self.uploaders: dict[Share, None] = {}  # oldest first
        self.blocked: dict[Share, float] = {}  # those that wait for their callers, and since when
        self.was_short = False
        self.freed = asyncio.Event()

    @property
    def held(self) -> int:
        return self.uploads + self.replies + self.sockets

    async def give_up_the_stalled(self) -> None:
        while True:
            await asyncio.sleep(1)
            patience, self.was_short = _PATIENCE_WHEN_SHORT if self.was_short else _PATIENCE_SECONDS, False
            for share, since in list(self.blocked.items()):
                if time.monotonic() - since > patience:
                    share.give_up()
            self.freed.set()  # whoever still lacks room says so again


class Share:
    """What one request or socket holds."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.patience = asyncio.timeout(None)  # its work runs inside this
        self.upload = self._reply = self._socket = 0
        self.progressed_at, self._progressed_to = 0.0, 0

    def give_up(self) -> None:
        if not self.patience.expired():
            self.patience.reschedule(0)

    def set_upload(self, size: int) -> None:
        """The oldest upload is never refused, so one always gets through."""
        budget, has_grown = self._budget, size > self.upload
        if not self.upload or size < self.upload or size >= self._progressed_to + _PROGRESS_BYTES:
            self.progressed_at, self._progressed_to = time.monotonic(), size
        budget.uploads += size - self.upload
        self.upload = size
        if not size:
            budget.uploaders.pop(self, None)
            return
        budget.uploaders[self] = None
        if has_grown and budget.held > budget.most and next(iter(budget.uploaders)) is not self:
            budget.was_short = True
            raise Overloaded("overloaded", "the server's buffers are full (--max-buffer-mb); send this again shortly")

    def end_upload(self) -> None:
        """Its bytes still count, but it is no longer the oldest, however long its request then waits."""
        self._budget.uploaders.pop(self, None)

    def reserve_socket(self, size: int) -> None:
        """For a socket, whose messages fill buffers before they can be counted."""
        if self._budget.sockets + size > self._budget.most // 4:
            raise Overloaded("overloaded", "the server has no room for another socket (--max-buffer-mb); use HTTP")
        self._socket = size
        self._budget.sockets += size

    def add_reply(self, size: int) -> None:
        self._reply += size
        self._budget.replies += size
        if size < 0:
            self._budget.freed.set()

    def has_room(self) -> bool:
        """A reply that has begun goes on, since only so can it free what it holds."""
        budget = self._budget
        is_full = budget.replies >= budget.most // 2 or budget.held >= budget.most
        return not is_full or not budget.replies or self._reply > 0

    def is_ample(self) -> bool:
        """Whether there is room to keep something that could be made again."""
        return self._budget.replies < self._budget.most // 4 and self._budget.held < self._budget.most

    async def room(self) -> None:
        while not self.has_room():
            self._budget.was_short = True
            self._budget.freed.clear()
            await self._budget.freed.wait()

    async def on_caller(self, exchange: Awaitable[Result], since: float | None = None) -> Result:
        """For whatever waits until the caller sends or reads."""
        if self.upload or self._reply or self._socket:
            self._budget.blocked[self] = since or time.monotonic()
        try:
            return await exchange
        finally:
            self._budget.blocked.pop(self, None)

    def close(self) -> None:
        self.set_upload(0)
        self._budget.sockets -= self._socket
        self.add_reply(-self._reply)
