"""An event loop on a thread of its own. It starts on first use, and again after a close or a fork."""

import asyncio
import atexit
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

from rollstitch.client.lock import LOCK

Result = TypeVar("Result")


class LoopThread:
    """Not anyio's portal, which waits for its thread when it is collected, and so hangs a forked process."""

    def __init__(self, finish: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """``finish`` runs on the loop before it stops."""
        self._finish = finish
        self._thread: Thread | None = None
        self._loop: asyncio.AbstractEventLoop

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with LOCK:
            if not (self._thread and self._thread.is_alive()):
                self._loop = asyncio.new_event_loop()
                self._thread = Thread(target=self._serve, args=[self._loop], name="rollstitch", daemon=True)
                self._thread.start()
                # Any later in the interpreter's exit the thread is frozen, and closing would wait for it for ever.
                atexit.register(self.close)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        with LOCK:
            atexit.unregister(self.close)
            thread, self._thread = self._thread, None
            if not (thread and thread.is_alive()):
                return
            loop = self._loop
        try:
            asyncio.run_coroutine_threadsafe(self._finish(), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        # A fork never frees this frame, so it never collects the client, which would unhook its parent's sockets.
        with asyncio.Runner(loop_factory=lambda: loop):  # which cancels the calls still under way
            loop.run_forever()
