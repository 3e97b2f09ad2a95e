"""Finds the tokens that follow a reply, from the engine's renderings alone.

The chat is rendered with two stand-ins for the reply, which differ in their last token. What follows that token is the
end of the turn, the new messages and the next turn's opening. No token is searched for, so no text can pass for one.
"""

import asyncio
from collections.abc import Awaitable, Callable

from rollstitch.capture.continuation.fingerprint import STEERING
from rollstitch.capture.continuation.lineage import Parent
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.fields import Json, omitting

Render = Callable[[Json], Awaitable[list[int]]]

# A letter and a digit: a tokenizer that merged one with the template's next character would not merge the other.
_STAND_INS = ("Done\nx", "Done\n7")
_NO_HISTORY = [{"role": "user", "content": "Go"}]


async def spliced(render: Render, request: Json, reply_at: int, plain: list[int], parent: Parent) -> list[int]:
    """The parent's sequence, then what is new. ``plain`` is the rendering of ``request``."""
    history, new = request["messages"][:reply_at], request["messages"][reply_at + 1 :]
    bare = omitting(request, "tools", "documents", *STEERING)
    chats = [
        fields | {"messages": [*before, {"role": "assistant", "content": text}, *new]}
        for fields, before in ((request, history), (bare, _NO_HISTORY))
        for text in _STAND_INS
    ]
    renderings = await asyncio.gather(*map(render, chats))
    before_reply, in_place = _around_reply(*renderings[:2])
    _, tail = _around_reply(*renderings[2:])
    # The real reply must be followed by the same tokens as a stand-in is.
    if plain[-len(in_place) :] != in_place:
        raise NotContinued(Outcome.JOINT_UNPROVED)
    # And they must come from the new messages alone, but for what the parent's sequence already holds.
    if in_place != tail and not _was_moved(_insertion(tail, in_place), parent.sequence, before_reply):
        raise NotContinued(Outcome.JOINT_UNPROVED)

    if parent.sequence[-1] == tail[0]:
        return parent.sequence + tail[1:]
    if parent.note.is_cut:
        return parent.sequence + tail
    # The model ended its turn with another token than the template does, and nothing says what may follow that one.
    raise NotContinued(Outcome.UNKNOWN_ENDING)


def _around_reply(one: list[int], other: list[int]) -> tuple[list[int], list[int]]:
    at = _shared_length(one, other)
    after = one[at + 1 :]
    if not after or after != other[at + 1 :]:
        raise NotContinued(Outcome.JOINT_UNPROVED)
    return one[:at], after


def _shared_length(one: list[int], other: list[int]) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _insertion(short: list[int], long: list[int]) -> list[int]:
    """The one run of tokens that makes ``short`` into ``long``."""
    start = _shared_length(short, long)
    end = start + len(long) - len(short)
    if end <= start or long[end:] != short[start:]:
        raise NotContinued(Outcome.JOINT_UNPROVED)
    return long[start:end]


def _was_moved(block: list[int], sequence: list[int], before_reply: list[int]) -> bool:
    """Whether the history has lost the block, as with a template that keeps the tools beside the last question."""
    wanted, before, now = ("".join(f"<{token}>" for token in tokens) for tokens in (block, sequence, before_reply))
    return wanted in before and wanted not in now
