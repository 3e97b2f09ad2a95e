"""An API that is not the engine's: its request becomes a chat, and a `Writer` gives the chat's reply its form."""

from abc import ABC, abstractmethod
from typing import Any

import orjson
from prometheus_client import Counter

from rollstitch.capture.apis.chat import Chat
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.tools import Toolbox
from rollstitch.capture.apis.translation.writer import Writer
from rollstitch.capture.engines.dialect import CHAT
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.engines.sse import DONE
from rollstitch.capture.fields import Json

# In the default registry, which is the one that vLLM's own /metrics shows. Only known kinds are left out.
LEFT_OUT = Counter("rollstitch_left_out_tools", "Captured calls that offered a hosted tool, by its kind.", ["tool"])


class Translation(Chat, ABC):
    max_tokens_is_ceiling = True  # coding agents send one large number, whatever the context
    _writer: Writer  # from `request` on

    def __init__(self, path: str) -> None:
        super().__init__(CHAT)
        self._tools = Toolbox()

    @staticmethod
    @abstractmethod
    def worded(failure: Failure) -> tuple[int, Json]: ...

    def mark(self, captures: list[Json], choices: list[Choice]) -> None:
        self._writer.sampling = captures[0]["sampling"] | {"temperature": captures[0].get("temperature")}
        if left_out := sorted(self._tools.left_out):
            captures[0].setdefault("metadata", {})["left_out_tools"] = left_out
            for kind in left_out:
                LEFT_OUT.labels(kind).inc()

    def engine_error(self, status: int, body: bytes) -> tuple[int, Json] | bytes:
        return self.worded(Failure.of_engine(status, body))

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps(self._writer.whole(reply))

    def event(self, event: Any) -> bytes:
        return self._writer.event(event)

    def raw_event(self, data: bytes) -> bytes:
        return self._writer.end(None if data == DONE else Failure.of_engine(200, data))

    def broken_off(self) -> bytes:
        return self._writer.end(Failure(502, "the engine's stream broke off"))
