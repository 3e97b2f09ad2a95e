"""One request and its reply: reads the run, the query and the body, and writes what the caller accepts."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any, TypeVar, get_args, get_origin
from urllib.parse import parse_qsl

from anyio import CapacityLimiter
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from rollstitch import asgi
from rollstitch.errors import Invalid
from rollstitch.records.fields import DEFAULT_RUN, checked_id
from rollstitch.records.validation import Model, validated
from rollstitch.server.http import negotiation
from rollstitch.server.settings import MIB
from rollstitch.server.state import State
from rollstitch.service.budget import Share
from rollstitch.service.decoding import decoded
from rollstitch.service.service import in_thread, in_worker, turn_to_reply
from rollstitch.store.protocol import Key
from rollstitch.wire import encoding
from rollstitch.wire.encoding import Chunk
from rollstitch.wire.parsing import parse_document

Result = TypeVar("Result")
_STRETCH_BYTES = 2 * 2**20
_BUFFERED_BYTES = 2**16  # a socket takes this much at once, whatever its reader does
_WATCH_AFTER_SECONDS = 0.02  # most requests are over by then, and need no task to watch their caller


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.state: State = scope["app"].state.rollstitch
        self.service, self.settings = self.state.service, self.state.settings
        self.headers = Headers(scope=scope)
        self.share = Share(self.service.budget)
        self.status, self.reply_type, self.reply_headers = 200, encoding.JSON, dict[str, str]()
        self.replied_at: float | None = None
        self.has_caller_left = False
        self._unsent = b""
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def negotiate(
        self, query_model: type[BaseModel] | None, offered: tuple[str, ...], workers: CapacityLimiter
    ) -> None:
        self.workers, self.content_type = workers, self.headers.get("content-type", "")
        if offered:
            self.reply_type = negotiation.reply_type(self.headers.get("accept", ""), self.content_type, offered)
        self._query = _parse_query(self.scope["query_string"], query_model)
        self.run = checked_id("run", self._query.pop("run", DEFAULT_RUN))
        if self._query and query_model is None:
            name = next(iter(self._query))[:80]
            raise Invalid("invalid_request", f"{name} is not a query parameter of this route; only run is")

    def path_id(self, name: str) -> str:
        return checked_id(f"the URL's {name.replace('_', ' ')}", self.scope["path_params"][name])

    @property
    def key(self) -> Key:
        return Key(self.run, self.path_id("rollout_id"))

    def query(self, model: type[Model]) -> Model:
        return validated(model, self._query, from_text=True)

    async def receive(self) -> Message:
        message = await self.share.on_caller(self._receive(), since=self.share.progressed_at)
        self.share.set_upload(self.share.upload + len(message.get("body", b"")))
        return message

    async def body(self) -> bytes:
        pieces, size, limit = [], 0, self.settings.max_record_mb * MIB
        async with aclosing(asgi.body_pieces(self.headers, self.receive, limit, "--max-record-mb")) as body:
            async for piece, _ in body:
                pieces.append(piece)
                self.share.set_upload(size := size + len(piece))  # now that it is inflated
        self.share.end_upload()
        return b"".join(pieces)

    async def document(self, model: type[Model]) -> Model:
        return await self.read(partial(validated, model))

    async def read(self, validate: Callable[[Any], Result]) -> Result:
        """The body as one value. An empty one counts as an empty object. The request then ends if its caller leaves."""
        data = await self.body()
        self.end_if_caller_leaves()
        if not data:
            return validate({})
        media_type = negotiation.body_type(self.content_type, negotiation.DOCUMENTS)
        return await decoded(self.service, len(data), lambda: validate(parse_document(data, media_type)))

    def end_if_caller_leaves(self) -> None:
        if self._watcher is None:
            self._watcher = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        await asgi.until_disconnect(self._receive)
        self.has_caller_left = True
        self.share.give_up()

    def reply(self, value: Any) -> None:
        """For a value that is small."""
        self.reply_encoded(encoding.dumps(value, self.reply_type))

    def reply_encoded(self, data: bytes) -> None:
        self._unsent += data

    async def reply_with(self, make: Callable[[], Any]) -> None:
        """For a value that takes work to make."""
        await self.reply_bytes(lambda: encoding.dumps(make(), self.reply_type))

    async def reply_bytes(self, make: Callable[[], bytes]) -> None:
        self.end_if_caller_leaves()
        async with turn_to_reply(self.workers, self.share):
            data = await in_thread(make)
            self.share.add_reply(len(data))
        if len(data) < _STRETCH_BYTES:
            self._unsent = data
        else:
            await self.write([data])

    async def write(self, chunks: Iterable[Chunk], cannot_fail: bool = False) -> None:
        """A worker makes the reply a stretch at a time. Until the first is full, an error can still be sent.

        What cannot fail goes in shorter stretches, so that the caller decodes its start while the rest is made.
        """
        self.end_if_caller_leaves()
        size = _STRETCH_BYTES // 4 if cannot_fail else _STRETCH_BYTES
        stretches = encoding.stretches(chain([self._unsent], chunks), size)
        while len(stretch := await in_worker(self.workers, next, stretches)) == size:
            if self.replied_at is None:
                self.share.add_reply(2 * _STRETCH_BYTES)  # this one, and the last in the socket's buffer
                await self._start(None)
            await self._send_body(stretch, more=True)
        self._unsent = stretch

    async def end(self) -> None:
        data, self._unsent = self._unsent, b""
        if self.replied_at is None:
            await self._start(len(data))
        if len(data) > _BUFFERED_BYTES:  # the next send returns once the caller has taken this
            self.share.add_reply(len(data))
            await self._send_body(data, more=True)
            data = b""
        await self._send_body(data, more=False)

    def close(self) -> None:
        self.share.close()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def _start(self, length: int | None) -> None:
        self.replied_at = time.perf_counter()
        charset = "; charset=utf-8" if self.reply_type.startswith("text/") else ""
        headers = self.reply_headers | {"content-type": self.reply_type + charset}
        if length is not None:
            headers["content-length"] = str(length)
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": self.status, "headers": raw})

    async def _send_body(self, data: bytes, more: bool) -> None:
        await self.share.on_caller(self._send({"type": "http.response.body", "body": data, "more_body": more}))


def _parse_query(text: bytes, model: type[BaseModel] | None) -> dict[str, Any]:
    """A list may be repeated, or joined by commas."""
    query: dict[str, Any] = {}
    for name, value in parse_qsl(text.decode("latin-1"), keep_blank_values=True):
        if model is not None and name in model.model_fields and _is_list(model.model_fields[name].annotation):
            query.setdefault(name, []).extend(filter(None, value.split(",")))
        elif query.setdefault(name, value) != value:
            raise Invalid("invalid_request", f"{name[:80]} is given twice, with different values; give it once")
    return query


def _is_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, get_args(annotation)))
