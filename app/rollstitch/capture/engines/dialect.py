"""A dialect widens one request, and narrows the reply back to what the agent asked for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel

from rollstitch.capture.fields import Json
from rollstitch.records.sampling import NO_PENALTY, NO_TRUNCATION

CHAT = "/v1/chat/completions"
CHAT_PROBE: Json = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 1}
PROBE_IDS = [100, 101, 102]  # an engine may have no tokenizer
_PLAIN_SAMPLING = {"temperature": 1.0} | NO_TRUNCATION | NO_PENALTY | {"top_k": -1}  # SGLang refuses a top_k of 0


@dataclass(frozen=True, slots=True)
class Wanted:
    """What the capture layer wants of every call, beside its ids and logprobs."""

    heads: int = 0
    routes: bool = False
    live_streams: bool = True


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
    probe: ClassVar[Json]  # a request for one token
    nests_sampling: ClassVar[bool] = False  # under sampling_params
    limit_names: ClassVar[tuple[str, ...]] = ("max_tokens",)  # those that it heeds; the first wins
    request: Json  # what the engine gets
    asked: Asked
    restreams = False  # the agent asked for a stream, and the engine is asked for a whole reply
    has_heads = False

    @abstractmethod
    def __init__(self, request: Json, wanted: Wanted) -> None: ...

    @abstractmethod
    def narrow(self, event: Any) -> bool:
        """Takes what was added out of a reply or a stream's event, in place. False if the agent is owed none of it."""

    def state_sampling(self, defaults: Json) -> None:
        """Leaves no sampling setting to the engine, so that the request is a true record of them whatever it runs."""
        defaults = _PLAIN_SAMPLING | defaults
        if not self.nests_sampling:
            self.request = _filled(self.request, defaults)
        elif isinstance(given := self.request.get("sampling_params") or {}, list):
            self.request["sampling_params"] = [_filled(each, defaults) for each in given]
        else:
            self.request["sampling_params"] = _filled(given, defaults)

    def is_ending(self, event: Json) -> bool:
        """Whether an agent may take this event for the end of a reply."""
        for choice in event.get("choices") or ():
            if choice.get("finish_reason"):
                return True
        return not event.get("choices")

    def choices_in(self, event: Json) -> list[object]:
        return [choice.get("index") for choice in event.get("choices") or ()]

    def _choose_streaming(self, needs_whole_reply: bool) -> None:
        if not self.asked.stream:
            return
        if needs_whole_reply:
            self.restreams = True
            self.request["stream"] = False
            self.request.pop("stream_options", None)
        elif not self.asked.wants_usage:  # its counts are how a gap in the ids shows
            self.request["stream_options"] = {"include_usage": True}


def _filled(parameters: Any, defaults: Json) -> Any:
    if not isinstance(parameters, dict):  # the engine has the better words for that
        return parameters
    # A null is a setting left open. For any other field, such as a limit, it has a meaning of its own.
    unset = {name: defaults[name] for name in _PLAIN_SAMPLING if parameters.get(name) is None}
    return parameters | {name: value for name, value in defaults.items() if name not in parameters} | unset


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
