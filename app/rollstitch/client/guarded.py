"""A coroutine that is cancelled before its first step runs none of its code. A push must be owed even then."""

from collections.abc import Callable, Coroutine, Generator
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, TypeVar

Result = TypeVar("Result")


class Guarded(Coroutine[Any, Any, Result]):
    def __init__(self, work: Coroutine[Any, Any, Result], if_never_started: Callable[[], None]) -> None:
        self._work, self._if_never_started = work, if_never_started

    def __await__(self) -> Generator[Any, Any, Result]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def close(self) -> None:
        self._work.close()

    def throw(self, *error: Any) -> Any:
        if getcoroutinestate(self._work) == CORO_CREATED:
            self._if_never_started()
        return self._work.throw(*error)
