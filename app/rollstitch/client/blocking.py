"""The blocking client: the asyncio one, run on a thread of its own. Pushes from many threads still merge."""

import atexit
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from rollstitch.client.asynchronous import AsyncClient
from rollstitch.client.connection import DEFAULT_URL
from rollstitch.records.fields import DEFAULT_RUN

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Awaitable[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(method)
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._portal.call(partial(method, self._client, *args, **kwargs))

    return call


class Client:
    """Takes the arguments of `AsyncClient`, and has its methods."""

    def __init__(self, url: str = DEFAULT_URL, run: str = DEFAULT_RUN, **options: Any) -> None:
        self._client = AsyncClient(url, run, **options)
        self._stack = ExitStack()
        self._portal: BlockingPortal = self._stack.enter_context(start_blocking_portal())
        self._stack.callback(self._portal.call, self._client.close)
        # Any later in the interpreter's exit the thread is frozen, and closing would wait for it for ever.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stack.close()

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
