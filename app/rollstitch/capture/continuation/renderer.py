"""Asks the engine how it renders a chat."""

import logging
from collections.abc import Callable
from typing import TypeVar

from rollstitch.capture.asking import Asker, context_in
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.fields import Json, omitting
from rollstitch.wire.arrays import Array, naturals

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")

# The engine would refuse a probe that leaves no room for the agent's reply.
_NOT_RENDERED = ("stream", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens")


class Renderer:
    def __init__(self, asker: Asker, engine: Engine) -> None:
        self._asker, self._engine = asker, engine

    async def render(self, request: Json) -> Array:
        engine = self._engine
        body = omitting(request, *_NOT_RENDERED, *engine.ignored_by_chat)
        return await self._ask(engine.render_path, body, lambda reply: naturals(reply[engine.rendered_ids]))

    async def context_limit(self) -> int:
        return await self._ask("/v1/models", None, context_in)

    async def _ask(self, path: str, request: Json | None, read: Callable[[Json], Answer]) -> Answer:
        try:
            return read(await self._asker.ask(path, request))
        except Exception as error:  # whatever the engine raises here, the call itself may still work
            log.warning("%s failed: %a", path, str(error))
            raise NotContinued(Outcome.RENDER_FAILED) from None
