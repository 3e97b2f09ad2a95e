"""The middleware's own questions to the engine. They take an agent's way in, with its headers, and are not captured."""

import asyncio
from typing import Any

import orjson
from starlette.types import ASGIApp, Message, Scope

from rollstitch.capture.address import OWN_REQUEST
from rollstitch.capture.asgi import with_json_body
from rollstitch.capture.fields import Json


class Unanswered(Exception):
    def __init__(self, path: str, status: int, words: str) -> None:
        super().__init__(f"{path} answered {status}: {words[:300]}")
        self.status = status


class Asker:
    def __init__(self, engine: ASGIApp, scope: Scope) -> None:
        self._engine, self._scope = engine, scope

    async def ask(self, path: str, request: Json | None = None) -> Any:
        """A GET if there is no request."""
        body = b"" if request is None else orjson.dumps(request)
        full_path = self._scope.get("root_path", "") + path
        scope = {
            **with_json_body(self._scope),
            "method": "GET" if request is None else "POST",
            "path": full_path,
            "raw_path": full_path.encode(),
            "state": dict(self._scope.get("state", ())),
            OWN_REQUEST: True,
        }
        scope["headers"].append((b"x-rollstitch-probe", b"true"))
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def keep(message: Message) -> None:
            sent.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                incoming.put_nowait({"type": "http.disconnect"})

        try:
            await self._engine(scope, incoming.get, keep)
            status, reply = sent[0]["status"], b"".join(message.get("body", b"") for message in sent)
            if status == 200:
                return orjson.loads(reply)
        except Exception as error:  # whatever the engine raises here, the agent's own call may still work
            raise Unanswered(path, 500, str(error)) from None
        raise Unanswered(path, status, reply[:300].decode(errors="replace"))


def context_in(models: Json) -> int:
    """Of a reply of ``/v1/models``. An adapter states none, and has its base model's."""
    return min(int(model["max_model_len"]) for model in models["data"] if model.get("max_model_len"))
