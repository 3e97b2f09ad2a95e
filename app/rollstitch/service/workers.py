"""Keeps decoding, assembly and encoding off the event loop, in a bounded number of threads."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Workers:
    def __init__(self, count: int) -> None:
        self.count = count
        self.depth = 0  # jobs waiting or running
        self._free = asyncio.Semaphore(count)

    async def run(self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        self.depth += 1
        try:
            async with self._free:
                return await asyncio.to_thread(job, *args, **kwargs)
        finally:
            self.depth -= 1
