"""Sockets and tasks belong to one event loop, but a client may outlive its loop, or serve several at once."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class PerLoop(Generic[Value]):
    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[asyncio.AbstractEventLoop, Value] = {}

    def get(self) -> Value:
        """The running loop's, made on first use."""
        loop = asyncio.get_running_loop()
        if loop not in self._values:
            for ended in [other for other in list(self._values) if other.is_closed()]:
                self._values.pop(ended, None)
            self._values[loop] = self._make()
        return self._values[loop]

    def take(self) -> Value | None:
        """Forgets the running loop's, for the caller to close."""
        return self._values.pop(asyncio.get_running_loop(), None)
