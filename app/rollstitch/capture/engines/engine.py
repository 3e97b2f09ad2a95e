"""All that the capture layer knows of an engine that it stands in front of."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from rollstitch.capture.engines.dialect import Dialect
from rollstitch.capture.engines.prober import Prober
from rollstitch.capture.engines.profile import Profile
from rollstitch.capture.fields import Json


class Engine(ABC):
    dialects: ClassVar[Mapping[str, type[Dialect]]]  # by path
    other_generating_paths: ClassVar[tuple[str, ...]]  # these give no exact tokens
    count_path: ClassVar[str]  # takes a chat of any length, and gives its `count`
    streams_live: ClassVar[bool]  # its chats, by default
    render_path: ClassVar[str]  # takes a chat, and gives the ids of its prompt
    rendered_ids: ClassVar[str]  # the field that holds them
    renders_last_reply: ClassVar[bool]  # a chat that ends with a reply has it as an assistant's turn
    ignored_by_chat: ClassVar[tuple[str, ...]] = ()  # fields that only the render route would heed

    @abstractmethod
    def as_prompt(self, ids: object) -> Json:
        """The fields that make a chat take these ids in place of its rendering."""

    @abstractmethod
    async def describe(self, prober: Prober, profile: Profile) -> None:
        """Fills in all of a profile but its mode."""
