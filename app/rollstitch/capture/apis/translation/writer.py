"""Writes a chat's reply in another API, whole or as a stream, and the same in both: reasoning, text, then tool calls.

Reasoning and text go out as they come. Tool calls wait for the end, which the relay holds until the capture is
stored: an agent runs a tool as soon as its block closes, and only whole arguments can be checked.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import orjson

from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.spelling import agent_call_id
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.message import Message
from rollstitch.capture.fields import Json
from rollstitch.records.endings import Ending, ending_of_reply

Kind = Literal["reasoning", "text"]
_QUIET_CHUNKS = 128  # an agent gives up on a stream that says nothing for some minutes


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int = 0
    cached: int = 0  # of the prompt
    generated: int = 0
    reasoning: int = 0  # of the generated

    @classmethod
    def of(cls, usage: Json) -> "Usage":
        generated = usage.get("completion_tokens_details") or usage
        return cls(
            usage.get("prompt_tokens") or 0,
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            usage.get("completion_tokens") or 0,
            generated.get("reasoning_tokens") or 0,
        )


def sse(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))


class Writer(ABC):
    def __init__(self, model: object) -> None:
        self.id = ""  # the engine's, which is the capture's response_id
        self.model = str(model or "")
        self.usage = Usage()
        self.sampling: Json | None = None  # as applied, by whose limit a cut tool call shows
        self.finish_reason: str | None = None
        self.stopped_at: object = None
        self._open: Kind | None = None
        self._pieces: list[str] = []  # of the open block
        self._held = Message()  # tool calls, and reasoning that came after text
        self._quiet = 0
        self._failure: Failure | None = None
        self._is_over = False

    @abstractmethod
    def _whole(self, reasoning: str, text: str, calls: list[ToolCall]) -> Json: ...

    @abstractmethod
    def _start(self) -> bytes: ...

    @abstractmethod
    def _open_block(self, kind: Kind) -> bytes: ...

    @abstractmethod
    def _delta(self, text: str) -> bytes:
        """Of the open block. This runs for every token."""

    @abstractmethod
    def _close_block(self, kind: Kind, text: str) -> bytes: ...

    @abstractmethod
    def _sign_of_life(self) -> bytes: ...

    @abstractmethod
    def _finish(self, calls: list[ToolCall]) -> bytes: ...

    @abstractmethod
    def _fail(self, failure: Failure) -> bytes: ...

    @property
    def ending(self) -> Ending:
        return ending_of_reply(self.finish_reason, self.usage.generated, self.sampling)

    def whole(self, reply: Json) -> Json:
        (choice,) = reply["choices"]
        self._identify(reply)
        self._take_ending(choice)
        self.usage = Usage.of(reply.get("usage") or {})
        self._held.add(choice["message"])
        return self._whole("".join(self._held.reasoning), "".join(self._held.text), list(self._calls()))

    def event(self, event: Json) -> bytes:
        try:
            sent = b"" if self.id else self._begin(event)
            if usage := event.get("usage"):
                self.usage = Usage.of(usage)
            for choice in event["choices"]:
                delta = choice["delta"]
                if text := delta.get("reasoning") or delta.get("reasoning_content"):
                    if self._open == "text":
                        self._held.reasoning.append(text)
                    else:
                        sent += self._add("reasoning", text)
                if text := delta.get("content"):
                    sent += self._add("text", text)
                if calls := delta.get("tool_calls"):
                    self._held.add({"tool_calls": calls})
                if choice.get("finish_reason"):
                    self._take_ending(choice)
        except MISSHAPEN:
            self._failure = self._failure or Failure.of_engine(200, orjson.dumps(event))
            return b""
        if sent:
            return sent
        self._quiet += 1
        return b"" if self._quiet % _QUIET_CHUNKS else self._sign_of_life()

    def end(self, failure: Failure | None) -> bytes:
        if self._is_over:
            return b""
        self._is_over, failure = True, failure or self._failure
        if failure is None and self.finish_reason is None:
            failure = Failure(502, "the engine's stream ended before its reply did")
        if failure is not None:
            return self._fail(failure)
        sent = self._add("reasoning", "".join(self._held.reasoning)) if self._held.reasoning else b""
        return sent + self._close() + self._finish(list(self._calls()))

    def _begin(self, event: Json) -> bytes:
        self._identify(event)
        return self._start()

    def _identify(self, event: Json) -> None:
        self.id, self.model = event.get("id") or uuid.uuid4().hex, event.get("model") or self.model

    def _take_ending(self, choice: Json) -> None:
        self.finish_reason = choice.get("finish_reason")
        self.stopped_at = choice.get("stop_reason") or choice.get("matched_stop")

    def _add(self, kind: Kind, text: str) -> bytes:
        if self._open == kind:
            self._pieces.append(text)
            return self._delta(text)
        closing = self._close()
        self._open, self._pieces = kind, [text]
        return closing + self._open_block(kind) + self._delta(text)

    def _close(self) -> bytes:
        kind, self._open = self._open, None
        return b"" if kind is None else self._close_block(kind, "".join(self._pieces))

    def _calls(self) -> Iterator[ToolCall]:
        for at, call in enumerate(self._held.tool_calls):
            yield ToolCall(agent_call_id(call.id or f"{self.id}-{at}"), call.name or "", "".join(call.arguments))
