"""Runs a side feature's heavy work in another process. In a thread, it would hold the interpreter that pushes need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from anyio import to_process

from rollstitch.records.validation import Model, validated
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import DOCUMENTS, body_type
from rollstitch.service.service import in_thread, turn_to_reply
from rollstitch.wire.parsing import parse_document

Given = TypeVar("Given")


@dataclass(frozen=True, slots=True)
class Asked:
    """A request whose body is not parsed yet, since that is part of the work."""

    body: bytes
    content_type: str
    reply_type: str

    @classmethod
    async def of(cls, exchange: Exchange) -> Self:
        return cls(await exchange.body(), exchange.content_type, exchange.reply_type)

    @property
    def media_type(self) -> str:
        return body_type(self.content_type, DOCUMENTS)

    def parsed(self) -> Any:
        return parse_document(self.body, self.media_type) if self.body else {}

    def document(self, model: type[Model]) -> Model:
        return validated(model, self.parsed())


async def reply_apart(exchange: Exchange, answer: Callable[[Given], bytes], gather: Callable[[], Given]) -> None:
    """``gather`` runs here, in a thread. ``answer`` and its argument must be fit to pickle.

    A caller who leaves ends the process.
    """
    exchange.end_if_caller_leaves()
    async with turn_to_reply(exchange.workers, exchange.share):
        data = await to_process.run_sync(answer, await in_thread(gather), cancellable=True)
        exchange.share.add_reply(len(data))
    exchange.workers = exchange.service.workers  # sending is light, and must not queue behind the next heavy request
    await exchange.write([data])
