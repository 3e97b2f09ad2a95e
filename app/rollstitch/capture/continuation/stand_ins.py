"""Finds where a reply ends in a rendering, by rendering two stand-ins for it that differ in one token.

No token is searched for in what an agent or a model wrote, so no text can pass for the end of a turn.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from rollstitch.capture.continuation.fingerprint import STEERING
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.fields import Json, omitting
from rollstitch.wire.arrays import Array

Render = Callable[[Json], Awaitable[Array]]

NO_HISTORY = [{"role": "user", "content": "Go"}]
# A letter and a digit: a tokenizer that merged one with the template's next character would not merge the other.
_LAST_TOKENS = ("x", "7")


def with_text(reply: Json, then: str = "") -> list[Json]:
    return [reply | {"content": f"Done\n{last}{then}"} for last in _LAST_TOKENS]


def with_arguments(reply: Json) -> list[Json]:
    """They keep its calls' ids and names, which a template may need for the results."""
    *others, call = reply["tool_calls"]
    # Tokenizers join one mark to a letter, but not two.
    functions = [call["function"] | {"arguments": f'{{"a": "..{last}"}}'} for last in _LAST_TOKENS]
    return [reply | {"tool_calls": [*others, call | {"function": function}]} for function in functions]


def alone(request: Json, messages: list[Json]) -> Json:
    """A request for these messages with no history or tools before them, so its size is theirs."""
    return omitting(request, "tools", "documents", *STEERING) | {"messages": [*NO_HISTORY, *messages]}


@dataclass(frozen=True, slots=True)
class StandIn:
    reply: Json
    rendering: Array
    end: int  # the position after its own token

    @property
    def after(self) -> Array:
        return self.rendering[self.end :]


async def stand_in(render: Render, request: Json, pair: list[Json], new: list[Json]) -> StandIn | None:
    """None if the template shows neither."""
    one, other = await all_of(*(render(alone(request, [reply, *new])) for reply in pair))
    if np.array_equal(one, other):
        return None
    end = shared_start(one, other) + 1
    if len(one) != len(other) or not np.array_equal(one[end:], other[end:]):
        raise NotContinued(Outcome.JOINT_UNPROVED)
    return StandIn(pair[0], one, end)


async def all_of(*renderings: Awaitable[Array]) -> list[Array]:
    """Waits for every one, so that none outlives the call if another fails."""
    found = []
    for each in await asyncio.gather(*renderings, return_exceptions=True):
        if isinstance(each, BaseException):
            raise each
        found.append(each)
    return found


def shared_start(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def shared_end(one: Array, other: Array) -> int:
    return shared_start(one[::-1], other[::-1])


def ends_with(tokens: Array, end: Array) -> bool:
    return shared_end(tokens, end) == len(end)
