"""The push pattern of every side: rollouts run at once, and each awaits its calls one after another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

Record = TypeVar("Record")


async def push_all(push: Callable[[Record], Awaitable[None]], rollouts: Sequence[Sequence[Record]]) -> None:
    async def agent(records: Sequence[Record]) -> None:
        for record in records:
            await push(record)

    await asyncio.gather(*map(agent, rollouts))
