"""A dialect widens one request, and narrows the reply back to what the agent asked for."""

from abc import ABC, abstractmethod
from typing import Any

from pydantic import BaseModel

from rollstitch.capture.settings import CaptureSettings

Json = dict[str, Any]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Asked(BaseModel):
    """The fields that capturing changes, read as leniently as the engines read them."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class Dialect(ABC):
    request: Json  # what the engine gets
    asked: Asked
    restreams = False  # the agent asked for a stream, and the engine is asked for a whole reply
    has_heads = False

    @abstractmethod
    def __init__(self, request: Json, settings: CaptureSettings) -> None: ...

    @abstractmethod
    def narrow(self, event: Any) -> bool:
        """Takes what was added out of a reply or a stream's event, in place. False if the agent is owed none of it."""

    def ending(self, event: Json) -> bool:
        """Whether an agent may take this event for the end of a reply."""
        for choice in event.get("choices") or ():
            if choice.get("finish_reason"):
                return True
        return not event.get("choices")

    def _choose_streaming(self, needs_whole_reply: bool) -> None:
        if not self.asked.stream:
            return
        if needs_whole_reply:
            self.restreams = True
            self.request["stream"] = False
            self.request.pop("stream_options", None)
        elif not self.asked.wants_usage:  # its counts are how a gap in the ids shows
            self.request["stream_options"] = {"include_usage": True}


def blank(holder: Json, names: list[str]) -> None:
    """Engines write null for a field that nobody asked for."""
    for name in names:
        if name in holder:
            holder[name] = None


def unasked(**asked: object) -> list[str]:
    return [name for name, was_asked in asked.items() if not was_asked]


def cut_rows(logprobs: Json, length: int) -> None:
    for entry in logprobs.get("content") or ():
        entry["top_logprobs"] = (entry.get("top_logprobs") or [])[:length]


def says_nothing(choice: Json) -> bool:
    """For a chunk that was sent only for its token ids, as while a parser withholds text."""
    return choice.get("delta") == {} and not choice.get("finish_reason") and not choice.get("logprobs")
