"""The plain ASGI that the middleware and the proxy share: reading a body, and refusing in OpenAI's shape."""

import zlib
from collections.abc import Iterable
from typing import Any

import orjson
from starlette.datastructures import Headers as HeaderMap
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rollstitch import asgi
from rollstitch.errors import Invalid, RollstitchError, TooLarge, Unavailable, shown

Headers = list[tuple[bytes, bytes]]
_GZIP = 16 + zlib.MAX_WBITS
_REPLACED = frozenset(
    {b"accept-encoding", b"content-encoding", b"content-length", b"content-type", b"transfer-encoding", b"x-side-call"}
)


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    """In lower case, and empty if absent."""
    return next((value for key, value in headers if key.lower() == name), b"").decode("latin-1").strip().lower()


def without(headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def with_json_body(scope: Scope, body: bytes) -> Scope:
    """The scope that an engine gets for a body that was written here."""
    headers = without(scope["headers"], _REPLACED)
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    # From 2.4 on, an app no longer listens for the disconnect, and would learn of it only with its next token.
    return {**scope, "headers": headers, "asgi": {"version": "3.0", "spec_version": "2.3"}}


async def read_body(receive: Receive, limit: int) -> bytes:
    parts, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            return b"".join(parts)


async def read_json(scope: Scope, receive: Receive, limit: int) -> dict[str, Any]:
    body = await asgi.read_body(HeaderMap(scope=scope), receive, limit, "max_request_mb")
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Invalid("malformed_body", f"the body cannot be read ({error}); send one JSON object in UTF-8") from None
    if not isinstance(value, dict):
        raise Invalid("malformed_body", f"the body is {shown(value)}; send one JSON object")
    return value


def _inflated(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP)
    inflated = inflater.decompress(body, limit + 1)
    if len(inflated) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise zlib.error("it is not one whole gzip member")
    return inflated


def _too_large(limit: int) -> TooLarge:
    return TooLarge("body_too_large", f"the body holds more than {limit} bytes; shorten it, or raise max_request_mb")


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def respond(send: Send, status: int, headers: Headers, body: bytes) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, error: RollstitchError) -> None:
    # Engines answer bad input with 400, and OpenAI's clients would take a 409 for a passing lock.
    status = 400 if error.status in (409, 410, 422) else error.status
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": f"rollstitch: {error.detail}", "type": kind, "param": None, "code": error.code}}
    should_retry = b"true" if isinstance(error, Unavailable) else b"false"
    headers = [(b"content-type", b"application/json"), (b"x-should-retry", should_retry)]
    await respond(send, status, headers, orjson.dumps(body))
