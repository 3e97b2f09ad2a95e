"""All that the capture layer knows of an agent's API."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from rollstitch.errors import RollstitchError

Json = dict[str, Any]


class Api(ABC):
    """Of one call. It is given the engine's events in the order in which the agent gets them, so it may keep state."""

    def __init__(self, path: str) -> None:
        self.engine_path = path

    @abstractmethod
    def request(self, asked: Json) -> Json:
        """The agent's request, in the words of `engine_path`."""

    @abstractmethod
    def reply(self, reply: Any) -> bytes:
        """The body for the engine's whole reply."""

    @abstractmethod
    def event(self, event: Any) -> bytes:
        """The agent's events for one of the engine's."""

    @abstractmethod
    def raw_event(self, data: bytes) -> bytes:
        """The same for the mark that ends the engine's stream, for its error, or for what cannot be read."""

    @abstractmethod
    def events_of(self, reply: Json, with_usage: bool) -> Iterator[Json]:
        """The events in which the engine would have streamed a whole reply."""

    @staticmethod
    @abstractmethod
    def error(error: RollstitchError) -> tuple[int, Json]:
        """The status and the body of a refusal."""
