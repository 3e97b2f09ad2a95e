"""The plain ASGI that the middleware and the proxy share: headers, JSON bodies and refusals."""

from collections.abc import Iterable

import orjson
from starlette.datastructures import Headers as HeaderMap
from starlette.types import Receive, Scope, Send

from rollstitch.asgi import read_body
from rollstitch.capture.apis import Api
from rollstitch.capture.engines.errors import Misconfigured
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid, RollstitchError, Unavailable, shown

Headers = list[tuple[bytes, bytes]]
JSON = [(b"content-type", b"application/json")]
_REPLACED = frozenset(
    {b"accept-encoding", b"content-encoding", b"content-length", b"content-type", b"transfer-encoding", b"x-side-call"}
)


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    """In lower case, and empty if absent."""
    return next((value for key, value in headers if key.lower() == name), b"").decode("latin-1").strip().lower()


def without(headers: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def with_bearer_key(headers: Headers) -> Headers:
    """Anthropic's clients send their key as ``x-api-key``, which engines do not read."""
    keys = {name: value for name, value in headers if name in (b"authorization", b"x-api-key")}
    if b"authorization" in keys or b"x-api-key" not in keys:
        return headers
    return [*headers, (b"authorization", b"Bearer " + keys[b"x-api-key"])]


def with_json_body(scope: Scope) -> Scope:
    """The scope that an engine gets for a body that is written here, once the engine asks for it."""
    headers = [*without(scope["headers"], _REPLACED), *JSON]
    # From 2.4 on, an app no longer listens for the disconnect, and would learn of it only with its next token.
    return {**scope, "headers": headers, "asgi": {"version": "3.0", "spec_version": "2.3"}}


async def read_json(scope: Scope, receive: Receive, limit: int) -> Json:
    body = await read_body(HeaderMap(scope=scope), receive, limit, "max_request_mb")
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Invalid("malformed_body", f"the body cannot be read ({error}); send one JSON object in UTF-8") from None
    if not isinstance(value, dict):
        raise Invalid("malformed_body", f"the body is {shown(value)}; send one JSON object")
    return value


async def respond(send: Send, status: int, headers: Headers, body: bytes) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, api: Api, error: RollstitchError) -> None:
    status, body = api.error(error)
    may_pass = isinstance(error, Unavailable) and not isinstance(error, Misconfigured)
    headers = [*JSON, (b"x-should-retry", b"true" if may_pass else b"false")]
    await respond(send, status, headers, orjson.dumps(body))
