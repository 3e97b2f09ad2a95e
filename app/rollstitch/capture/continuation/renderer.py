"""Asks the engine how it renders a chat. The questions take the agent's own way in, with the agent's headers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from starlette.types import ASGIApp, Message, Scope

from rollstitch.capture.address import OWN_REQUEST
from rollstitch.capture.asgi import with_json_body
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.recorder import log

Json = dict[str, Any]
Answer = TypeVar("Answer")


@dataclass(frozen=True, slots=True)
class TokenRoutes:
    render: str
    ids_field: str  # of the render route's reply
    as_prompt: Callable[[list[int]], Json]  # the fields that make the chat route take ids in place of its rendering
    keeps_last_reply: bool  # a chat that ends with a reply is rendered with it as an assistant's turn


TOKEN_ROUTES = {
    "vllm": TokenRoutes(
        "/v1/chat/completions/render",
        "token_ids",
        lambda ids: {"kv_transfer_params": {"prompt_token_ids": ids}},
        keeps_last_reply=True,
    ),
    "sglang": TokenRoutes("/v1/tokenize", "tokens", lambda ids: {"input_ids": ids}, keeps_last_reply=False),
}
# The engine would refuse a probe that leaves no room for the agent's reply.
_NOT_RENDERED = ("stream", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens")


class Renderer:
    def __init__(self, engine: ASGIApp, scope: Scope, routes: TokenRoutes) -> None:
        self._engine, self._scope, self._routes = engine, scope, routes

    async def render(self, request: Json) -> list[int]:
        body = orjson.dumps({name: value for name, value in request.items() if name not in _NOT_RENDERED})
        return await self._ask("POST", self._routes.render, body, lambda reply: list(reply[self._routes.ids_field]))

    async def context_limit(self) -> int:
        def read(reply: Json) -> int:
            # An adapter states none, and has its base model's.
            return min(int(model["max_model_len"]) for model in reply["data"] if model.get("max_model_len"))

        return await self._ask("GET", "/v1/models", b"", read)

    async def _ask(self, method: str, route: str, body: bytes, read: Callable[[Json], Answer]) -> Answer:
        path = self._scope.get("root_path", "") + route
        scope = {
            **with_json_body(self._scope, body),
            "method": method,
            "path": path,
            "raw_path": path.encode(),
            "state": dict(self._scope.get("state", ())),
            OWN_REQUEST: True,
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def keep(message: Message) -> None:
            sent.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                incoming.put_nowait({"type": "http.disconnect"})

        try:
            await self._engine(scope, incoming.get, keep)
            reply = b"".join(message.get("body", b"") for message in sent)
            if sent[0]["status"] != 200:
                raise ValueError(f"it answered {sent[0]['status']}: {reply[:300].decode(errors='replace')}")
            return read(orjson.loads(reply))
        except Exception as error:  # whatever the engine raises here, the call itself may still work
            log.warning("%s failed, so the prompt is the plain rendering: %a", route, str(error))
            raise NotContinued(Outcome.RENDER_FAILED) from None
