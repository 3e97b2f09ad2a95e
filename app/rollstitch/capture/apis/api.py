"""All that the capture layer knows of an agent's API."""

from collections.abc import Iterator
from typing import Any

import orjson

from rollstitch.capture.address import Address
from rollstitch.capture.apis.history import History
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.fields import Json, stated
from rollstitch.errors import RollstitchError

_IDENTITY = ("id", "created", "model", "service_tier", "system_fingerprint")


class Api:
    """Of one call. As it stands it is OpenAI's completions and the engines' token paths, which need no translation.

    It gets the engine's events in the order in which the agent does, so a translation may keep state.
    """

    chunk_object = "text_completion"
    max_tokens_is_ceiling = False  # and gives way to the context
    only_counts = False  # the tokens of a prompt, so that nothing is generated or recorded

    def __init__(self, path: str) -> None:
        self.engine_path = path

    async def request(self, asked: Json, address: Address, history: History) -> Json:
        """In the words of ``engine_path``."""
        return asked

    def as_asked(self, chat: Json) -> Json:
        """That request, with only the agent's last message as its last, where several were joined."""
        return chat

    def mark(self, captures: list[Json], choices: list[Choice]) -> None:
        """Adds to the captures of a whole reply, before they are stored and the agent gets its end."""

    def engine_error(self, status: int, body: bytes) -> tuple[int, Json] | bytes | None:
        """For a reply that is not a 200, or cannot be read. Bytes are a whole stream; None passes it on as it is."""
        return None

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps(reply)

    def event(self, event: Any) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(event)

    def raw_event(self, data: bytes) -> bytes:
        """For the mark that ends the engine's stream, its error, or what cannot be read."""
        return b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ")

    def broken_off(self) -> bytes | None:
        """The end of a stream whose engine vanished. None breaks the connection."""
        return None

    def events_of(self, reply: Json, with_usage: bool) -> Iterator[Json]:
        """Those in which the engine would have streamed a whole reply."""
        frame = {name: reply[name] for name in _IDENTITY if reply.get(name) is not None}
        frame["object"] = self.chunk_object
        # Whatever else the reply holds, such as prompt ids, comes once.
        rest = stated(reply, *frame, "choices", "usage")
        for choice in reply["choices"]:
            for part in self.parts_of(choice):
                yield frame | rest | {"choices": [part]}
                rest = {}
        if with_usage:
            yield frame | {"choices": [], "usage": reply.get("usage")}

    def parts_of(self, choice: Json) -> list[Json]:
        """OpenAI's SDK adds them up to the same choice."""
        return [choice]

    @staticmethod
    def error(error: RollstitchError) -> tuple[int, Json]:
        # Engines answer bad input with 400, and OpenAI's clients would take a 409 for a passing lock.
        status = 400 if error.status in (409, 410, 422) else error.status
        kind = "invalid_request_error" if status < 500 else "server_error"
        fields = {"message": f"rollstitch: {error.detail}", "type": kind, "param": None, "code": error.code}
        return status, {"error": fields}
