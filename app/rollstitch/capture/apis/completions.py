"""OpenAI's completions. The engines speak them, so nothing is translated."""

from collections.abc import Iterator
from typing import Any

import orjson

from rollstitch.capture.apis.api import Api, Json
from rollstitch.errors import RollstitchError

_IDENTITY = ("id", "created", "model", "service_tier", "system_fingerprint")


class Completions(Api):
    chunk_object = "text_completion"

    def request(self, asked: Json) -> Json:
        return asked

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps(reply)

    def event(self, event: Any) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(event)

    def raw_event(self, data: bytes) -> bytes:
        return b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ")

    def events_of(self, reply: Json, with_usage: bool) -> Iterator[Json]:
        frame = {name: reply[name] for name in _IDENTITY if reply.get(name) is not None}
        frame["object"] = self.chunk_object
        # Whatever else the reply holds, such as prompt ids, comes once.
        rest = stated_but(reply, *frame, "choices", "usage")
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


def stated_but(holder: Json, *left_out: str) -> Json:
    return {name: value for name, value in holder.items() if value is not None and name not in left_out}
