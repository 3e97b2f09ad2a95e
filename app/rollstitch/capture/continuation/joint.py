"""The tokens that follow a reply: the end of its turn, the new messages and the next turn's opening.

They come from renderings without the history. The whole chat's rendering then proves that they hold in place.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rollstitch.capture.continuation.fingerprint import digest
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.continuation.stand_ins import (
    Render,
    StandIn,
    alone,
    ends_with,
    shared_end,
    shared_start,
    stand_in,
    with_arguments,
    with_text,
)
from rollstitch.capture.fields import Json, omitting
from rollstitch.ledger.tree import find_tokens
from rollstitch.wire.arrays import Array

_IN_PLACE_ROLES = ("user", "tool", "assistant")  # a template may move any other message to the prompt's start


@dataclass(frozen=True, slots=True)
class _Frame:
    """What the template itself writes around the new messages."""

    before: Array  # from the reply to the first one's content
    after: Array  # from the last one's content on, up to any prefill


@dataclass(slots=True)
class Joint:
    """Of a chat whose message ``reply_at`` is the reply. ``plain`` is its rendering."""

    render: Render
    request: Json
    reply_at: int
    plain: Array
    _frame: _Frame | None = None

    async def after(self, sequence: Array, is_cut: bool) -> Array:
        """What is to follow the tokens of the call that gave the reply."""
        found, real = await self._stand_in()
        # A stand-in's arguments may close otherwise than the real ones.
        start = max(len(found.after) - shared_end(real, found.rendering), 0)
        if start and not (self._has_calls(found) and start < len((await self._frame_of(found)).before)):
            raise NotContinued(Outcome.JOINT_UNPROVED)
        if self._may_move:
            await self._frame_of(found)
        tail = await self._in_place(found, real, start, sequence)
        start = await self._after_ending(found, real, start, sequence, is_cut)
        if shared_start(tail, found.after) < start:
            raise NotContinued(Outcome.JOINT_UNPROVED)
        return tail[start:]

    @property
    def _reply(self) -> Json:
        reply: Json = self.request["messages"][self.reply_at]
        return reply

    @property
    def _new(self) -> list[Json]:
        new: list[Json] = self.request["messages"][self.reply_at + 1 :]
        return new

    @property
    def _may_move(self) -> bool:
        return any(message["role"] not in _IN_PLACE_ROLES for message in self._new)

    def _has_calls(self, found: StandIn) -> bool:
        """Whether it stands in for arguments, so that what closes a tool call comes before the end of the turn."""
        return found.reply.get("tool_calls") != self._reply.get("tool_calls")

    async def _stand_in(self) -> tuple[StandIn, Array]:
        """And the real reply's rendering without the history."""
        render, request, reply, new, found = self.render, self.request, self._reply, self._new, None
        if reply.get("tool_calls"):
            found = await stand_in(render, request, with_arguments(reply), new)
        found = found or await stand_in(render, request, with_text(reply), new)
        if found is None or not len(found.after):
            raise NotContinued(Outcome.JOINT_UNPROVED)
        return found, await render(alone(request, [reply, *new]))

    async def _frame_of(self, found: StandIn) -> _Frame:
        """From a rendering in which the new messages say something else."""
        if self._frame is None:
            new = [each if at and each["role"] == "assistant" else _reworded(each) for at, each in enumerate(self._new)]
            other = await self.render(alone(self.request, [found.reply, *new]))
            if (shared := shared_start(found.rendering, other)) < found.end:
                # The parent's sequence has no room for what they add before the reply.
                raise NotContinued(Outcome.RENDERING_CHANGED)
            closing = shared_end(found.after, other) if new else 0
            end = len(other)
            if len(new) > 1 and new[-1]["role"] == "assistant":
                probe = alone(self.request, [found.reply, *new[:-1], _reworded(new[-1])])
                end = shared_start(other, await self.render(probe))
            self._frame = _Frame(other[found.end : shared], other[len(other) - closing : end])
        return self._frame

    async def _in_place(self, found: StandIn, real: Array, start: int, sequence: Array) -> Array:
        """What follows the stand-in in the whole chat. From ``start`` on, it follows the real reply too."""
        tail, reply_start = found.after, shared_start(real, found.rendering)
        if ends_with(self.plain, real[min(reply_start, len(real) - len(tail) + start - 1) :]):
            return tail
        history = self.request["messages"][: self.reply_at]
        whole = await self.render(self.request | {"messages": [*history, found.reply, *self._new]})
        begin = shared_start(whole, self.plain)
        end = begin + found.end - reply_start
        in_place = whole[end:]
        is_stand_in = begin < end and np.array_equal(whole[begin:end], found.rendering[reply_start : found.end])
        if not is_stand_in or not ends_with(self.plain, in_place[start:]):
            raise NotContinued(Outcome.JOINT_UNPROVED)
        if np.array_equal(in_place, tail) or _has_moved_block(in_place, tail, sequence, whole[:begin]):
            return tail
        if not self._may_move and await self._is_same_but_for_marks(found, in_place):
            return in_place
        raise NotContinued(Outcome.JOINT_UNPROVED)

    async def _is_same_but_for_marks(self, found: StandIn, in_place: Array) -> bool:
        """As with a template that numbers tool results, or opens only the first of them."""
        tail = found.after
        if len(in_place) >= len(tail):
            return len(in_place) == len(tail)
        return ends_with(in_place, tail[len((await self._frame_of(found)).before) :])

    async def _after_ending(self, found: StandIn, real: Array, start: int, sequence: Array, is_cut: bool) -> int:
        """How many of the tokens after the stand-in the parent has, or has its own for."""
        tail, has_calls, last = found.after, self._has_calls(found), int(sequence[-1])
        reply = real[: len(real) - len(tail) + start]  # and what is before it
        if not has_calls and tail[0] == last:
            return 1
        if not is_cut and (written := await self._frame_through(found, start, last)):
            return written
        if has_calls:
            if (end := await self._end_of_turn(found)) is None:
                # Arguments may be cut at any token, so one that is in the frame is not yet the frame's.
                written = await self._frame_through(found, start, last)
                if written and ends_with(sequence, tail[start:written]) and last not in reply:
                    return written
                raise NotContinued(Outcome.UNKNOWN_ENDING)
            start = max(start, end)
        if tail[start] == last:
            return start + 1
        if is_cut or last == reply[-1] or last in (closing := (await self._frame_of(found)).after):
            return start
        # The model ended its turn in its own way. That replaces a token that closes any message, but not one that
        # says who speaks next.
        return start + (tail[start] in closing)

    async def _frame_through(self, found: StandIn, start: int, token: int) -> int | None:
        """The position after this token, if the template writes it between ``start`` and the first new content."""
        before: list[int] = (await self._frame_of(found)).before.tolist()
        return before.index(token, start) + 1 if token in before[start:] else None

    async def _end_of_turn(self, found: StandIn) -> int | None:
        """Where, after a tool call, the template goes on as it does after a text. Some never do."""
        with suppress(NotContinued):
            pair = with_text(omitting(self._reply, "tool_calls"))
            if (text := await stand_in(self.render, self.request, pair, self._new)) and ends_with(
                found.after, text.after
            ):
                end = len(found.after) - len(text.after)
                return end if end < len((await self._frame_of(found)).before) else None
        return None


def _reworded(message: Json) -> Json:
    """By a digest, which the message cannot have said."""
    return message | {"content": digest(repr(message.get("content")).encode())[:8]}


def _has_moved_block(in_place: Array, tail: Array, sequence: Array, before_reply: Array) -> bool:
    """Whether the history has lost what it adds, as with a template that keeps the tools beside the last question."""
    start = shared_start(tail, in_place)
    end = start + len(in_place) - len(tail)
    if end <= start or not np.array_equal(in_place[end:], tail[start:]):
        return False
    block = in_place[start:end].tobytes()
    return find_tokens(sequence.tobytes(), block) >= 0 > find_tokens(before_reply.tobytes(), block)
