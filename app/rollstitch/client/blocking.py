"""The blocking client: the asyncio one, run on a thread of its own. Pushes from many threads still merge."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollstitch.client.asynchronous import AsyncClient

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _LoopThread:
    """Not anyio's portal, which waits for its thread when it is collected, and so hangs a forked process."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="rollstitch", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which cancels the calls still under way
            runner.run(self._stopping.wait())

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(method)
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._thread().run(method(self._client, *args, **kwargs))

    return call


class Client:
    """Takes the arguments of `AsyncClient`, and has its methods."""

    def __init__(self, url: str | None = None, run: str | None = None, **options: Any) -> None:
        self._client = AsyncClient(url, run, **options)
        # By process, because a fork inherits no thread. It must neither use nor close its parent's loop.
        self._threads: dict[int, _LoopThread] = {}
        self._lock = threading.Lock()

    def _thread(self) -> _LoopThread:
        if thread := self._threads.get(pid := os.getpid()):
            return thread
        with self._lock:
            if pid not in self._threads:
                self._threads[pid] = _LoopThread()
                # Any later in the interpreter's exit the thread is frozen, and closing would wait for it for ever.
                atexit.register(self.close)
            return self._threads[pid]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        if thread := self._threads.pop(os.getpid(), None):
            thread.run(self._client.close())
            thread.stop()

    def base_url(self, engine_url: str, rollout_id: str, attempt: int = 0) -> str:
        return self._client.base_url(engine_url, rollout_id, attempt)

    open = _blocking(AsyncClient.open)
    push = _blocking(AsyncClient.push)
    push_many = _blocking(AsyncClient.push_many)
    push_completion = _blocking(AsyncClient.push_completion)
    seal = _blocking(AsyncClient.seal)
    seal_batch = _blocking(AsyncClient.seal_batch)
    trajectory = _blocking(AsyncClient.trajectory)
    retire = _blocking(AsyncClient.retire)
    captures = _blocking(AsyncClient.captures)
    rollout = _blocking(AsyncClient.rollout)
    rollouts = _blocking(AsyncClient.rollouts)
    delete = _blocking(AsyncClient.delete)
    runs = _blocking(AsyncClient.runs)
    delete_run = _blocking(AsyncClient.delete_run)
    chat_examples = _blocking(AsyncClient.chat_examples)
    chat_prefix = _blocking(AsyncClient.chat_prefix)
    rollout_examples = _blocking(AsyncClient.rollout_examples)
    extract_evidence = _blocking(AsyncClient.extract_evidence)
    verify_evidence = _blocking(AsyncClient.verify_evidence)
    combine_evidence = _blocking(AsyncClient.combine_evidence)
    enrich_evidence = _blocking(AsyncClient.enrich_evidence)
    evidence_tables = _blocking(AsyncClient.evidence_tables)
    export_evidence = _blocking(AsyncClient.export_evidence)
    evidence_report = _blocking(AsyncClient.evidence_report)
