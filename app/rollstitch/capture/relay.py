"""Passes an engine's reply through the reader and on to the agent, all but its end.

Agents stop reading at a ``finish_reason`` as well as at ``[DONE]``, so both wait for `release`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import orjson
from starlette.types import Message, Send

from rollstitch.capture.apis import Api
from rollstitch.capture.asgi import JSON, Headers, header, refuse, respond, without
from rollstitch.capture.engines import ReplyReader
from rollstitch.capture.engines.dialect import Dialect
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.sse import DONE, EventSplitter
from rollstitch.capture.fields import Json
from rollstitch.capture.prompts import LONG_BYTES

ReadLong = Callable[[bytes, Callable[[Any], None]], Any]
_LENGTH = frozenset({b"content-length", b"transfer-encoding"})
_ENCODING = frozenset({b"content-type", b"content-encoding"})
_LINE_FEED, _RETURN = b"\n\r"
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Relay(ABC):
    """JSON that is no engine's reply is refused by the reader, and the agent gets it as it is."""

    def __init__(
        self, start: Message, api: Api, dialect: Dialect, reader: ReplyReader, read_long: ReadLong, send: Send
    ) -> None:
        self.status: int = start["status"]
        self.headers = without(start.get("headers", ()), _LENGTH)
        self.fault: str | None = None  # why the reader has not seen all of the reply
        self._api, self._dialect, self._reader, self._send = api, dialect, reader, send
        self._read_long = read_long

    @property
    def finish_reason(self) -> str | None:
        """Of a call that the engine failed."""
        failure = self._reader.failure
        return self._reader.finish_reason_of(failure.detail) if failure else None

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    def add(self, piece: bytes, is_last: bool) -> bytes:
        """What the agent is to get at once."""

    @abstractmethod
    async def release(self) -> None:
        """A failure cancels every choice, so the agent must then see none of them finish."""

    async def break_off(self) -> None:
        """In place of `release`. Unless this ends the reply, the server fails the connection."""
        return

    def _read(self, data: bytes) -> Any:
        """None for what is not JSON."""
        try:
            if len(data) > LONG_BYTES:
                return self._read_long(data, self._reader.add)
            event = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            self.fault = f"the reply is compressed, cut short or not JSON ({error})"
            return None
        self._reader.add(event)
        return event


def relay_for(
    start: Message, api: Api, dialect: Dialect, reader: ReplyReader, read_long: ReadLong, send: Send
) -> Relay:
    headers = start.get("headers", ())
    is_stream = header(headers, b"content-type").startswith("text/event-stream")
    is_readable = start["status"] == 200 and header(headers, b"content-encoding") in ("", "identity")
    kind = _Live if is_stream and is_readable else _Whole
    return kind(start, api, dialect, reader, read_long, send)


class _Whole(Relay):
    async def open(self) -> None:
        self._pieces: list[bytes] = []
        self._reply: Any = None

    @property
    def finish_reason(self) -> str | None:
        if self.status == 200:
            return super().finish_reason
        return self._reader.finish_reason_of(b"".join(self._pieces).decode(errors="replace"))

    def add(self, piece: bytes, is_last: bool) -> bytes:
        self._pieces.append(piece)
        if is_last and self.status == 200:
            self._reply = self._read(b"".join(self._pieces))
        return b""

    async def release(self) -> None:
        if failure := self._reader.failure:
            await refuse(self._send, self._api, failure)
            return
        try:
            answer = self._as_sent() if self._reply is None else (self.status, *self._as_asked())
        except MISSHAPEN:
            answer = self._as_sent()
        await respond(self._send, *answer)

    def _as_sent(self) -> tuple[int, Headers, bytes]:
        body = b"".join(self._pieces)
        error = self._api.engine_error(self.status, body)
        if isinstance(error, bytes):
            return 200, [*without(self.headers, _ENCODING), *_EVENT_STREAM], error
        if error:
            return error[0], [*without(self.headers, _ENCODING), *JSON], orjson.dumps(error[1])
        return self.status, self.headers, body

    def _as_asked(self) -> tuple[Headers, bytes]:
        reply, api, dialect = self._reply, self._api, self._dialect
        dialect.narrow(reply)
        if not dialect.restreams:
            return self.headers, api.reply(reply)
        events = api.events_of(reply, dialect.asked.wants_usage)
        body = b"".join(map(api.event, events)) + api.raw_event(DONE)
        return [*without(self.headers, frozenset(dict(_EVENT_STREAM))), *_EVENT_STREAM], body


class _Live(Relay):
    async def open(self) -> None:
        self._splitter, self._is_between_events = EventSplitter(), True
        self._held: list[Json | bytes] = []
        self._held_choices: set[object] = set()
        self._holds_all = False  # no event may overtake an error, or one that cannot be read
        self._error: bytes | None = None
        await self._send({"type": "http.response.start", "status": self.status, "headers": self.headers})

    def add(self, piece: bytes, is_last: bool) -> bytes:
        was_between_events, self._is_between_events = self._is_between_events, piece[-2:] == b"\n\n"
        # This runs for every token, and nearly every piece is one whole event of one line.
        if was_between_events and self._is_between_events and piece[:7] == b"data: {":
            data = piece[6:-2]
            if _LINE_FEED not in data and _RETURN not in data:
                return self._pass(self._read(data), data)
        events = self._splitter.feed(piece) + (self._splitter.close() if is_last else [])
        if was_between_events and not events and piece.startswith(b":"):
            return b":\n\n"  # an engine's comments keep an idle connection open
        return b"".join([self._pass(None if data == DONE else self._read(data), data) for data in events])

    def _pass(self, event: Any, data: bytes) -> bytes:
        """The event as the agent is to have it now, which is empty if it is held or dropped."""
        dialect = self._dialect
        try:
            if event is not None:
                if not dialect.narrow(event):
                    return b""
                if not (dialect.is_ending(event) or (self._held and self._must_wait(event))):
                    return self._api.event(event)
                self._held_choices.update(dialect.choices_in(event))
                data = orjson.dumps(event)
        except MISSHAPEN:
            event = None
        if self._error is None and self._reader.failure:
            self._error = data
        self._holds_all |= event is None or self._error is not None
        self._held.append(data if event is None else event)
        return b""

    def _must_wait(self, event: Json) -> bool:
        """With n > 1, the choices that have not finished stay live."""
        return self._holds_all or not self._held_choices.isdisjoint(self._dialect.choices_in(event))

    async def release(self) -> None:
        api, held = self._api, self._held if self._error is None else [self._error, DONE]
        events = [api.raw_event(each) if isinstance(each, bytes) else api.event(each) for each in held]
        await self._send({"type": "http.response.body", "body": b"".join(events)})

    async def break_off(self) -> None:
        if (ending := self._api.broken_off()) is not None:
            await self._send({"type": "http.response.body", "body": ending})
