"""Asks the engine how it renders a chat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rollstitch.capture.asking import Asker, context_in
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
    def __init__(self, asker: Asker, routes: TokenRoutes) -> None:
        self._asker, self._routes = asker, routes

    async def render(self, request: Json) -> list[int]:
        body = {name: value for name, value in request.items() if name not in _NOT_RENDERED}
        return await self._ask(self._routes.render, body, lambda reply: list(reply[self._routes.ids_field]))

    async def context_limit(self) -> int:
        return await self._ask("/v1/models", None, context_in)

    async def _ask(self, route: str, request: Json | None, read: Callable[[Json], Answer]) -> Answer:
        try:
            return read(await self._asker.ask(route, request))
        except Exception as error:  # whatever the engine raises here, the call itself may still work
            log.warning("%s failed, so the prompt is the plain rendering: %a", route, str(error))
            raise NotContinued(Outcome.RENDER_FAILED) from None
