"""The middleware around a forwarder, for engines that cannot load it.

A request's own text never becomes part of an upstream URL: it only picks one of a fixed set.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from functools import partial

import aiohttp
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send
from xxhash import xxh3_64_intdigest

from rollstitch.asgi import read_body, until_disconnect
from rollstitch.capture.address import ADDRESS, OWN_REQUEST, SOURCE, Address
from rollstitch.capture.apis import api_at
from rollstitch.capture.asgi import refuse, respond, without
from rollstitch.capture.engines.served import ENGINES
from rollstitch.capture.middleware import CaptureMiddleware
from rollstitch.capture.settings import CaptureSettings, ProxySettings
from rollstitch.errors import BadGateway, NotFound, RollstitchError

log = logging.getLogger(__name__)

_ONE_HOP = frozenset(
    b"connection date expect host keep-alive proxy-authenticate proxy-authorization server te trailer "
    b"transfer-encoding upgrade".split()
)
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # engines close an idle connection after 5, and a request sent just then would fail


def create_proxy(settings: ProxySettings) -> CaptureMiddleware:
    shared = settings.model_dump(include=set(CaptureSettings.model_fields))
    return CaptureMiddleware(
        Forwarder(settings), upstream_of=partial(upstream_of, upstreams=settings.upstream), **shared
    )


def upstream_of(address: Address, upstreams: Sequence[str]) -> str:
    """Rendezvous hashing: replicas agree in any order, and removing an upstream moves only its own rollouts."""
    return max(upstreams, key=lambda url: xxh3_64_intdigest(f"{url} {address.run} {address.rollout_id}".encode()))


class Forwarder:
    def __init__(self, settings: ProxySettings) -> None:
        self._upstreams, self._in_turn = settings.upstream, itertools.cycle(settings.upstream)
        self._served = [("GET", "/v1/models"), *(("POST", path) for path in ENGINES[settings.engine].dialects)]
        self._largest_body = settings.max_request_mb * 2**20
        self._has_metrics = settings.continuation == "exact"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        try:
            await self._serve(scope, receive, send)
        except RollstitchError as error:
            await refuse(send, api_at(scope["path"]), error)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        # Not httpx: its pool walks every connection for each request, which is quadratic in the open streams.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept-encoding", "content-type"),
        ) as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = scope["method"], scope["path"]
        if self._has_metrics and asked == ("GET", "/metrics"):
            await respond(send, 200, [(b"content-type", CONTENT_TYPE_LATEST.encode())], generate_latest())
            return
        if asked not in self._served and not scope.get(OWN_REQUEST):
            raise NotFound("not_found", f"the proxy serves only {', '.join(map(' '.join, self._served))}")
        address = scope.get(ADDRESS)
        scope[SOURCE] = upstream = upstream_of(address, self._upstreams) if address else next(self._in_turn)
        # Without its headers, a body is read as it came, which is how it goes on.
        body = await read_body(Headers(), receive, self._largest_body, "max_request_mb")
        # Dropping the connection is what stops the engine.
        forwarding = asyncio.create_task(self._forward(upstream, scope, body, send))
        leaving = asyncio.create_task(until_disconnect(receive))
        try:
            await asyncio.wait([forwarding, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            forwarding.cancel()
            leaving.cancel()
        await asyncio.wait([forwarding])
        if not forwarding.cancelled():
            forwarding.result()

    async def _forward(self, upstream: str, scope: Scope, body: bytes, send: Send) -> None:
        headers = [
            (name.decode(), value.decode(errors="replace")) for name, value in without(scope["headers"], _ONE_HOP)
        ]
        try:
            reply = await self._session.request(
                scope["method"], upstream + scope["path"], headers=headers, data=body or None, allow_redirects=False
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("no answer from %s: %a", upstream, str(error))
            raise BadGateway("engine_unreachable", "the engine did not answer; try again") from None
        async with reply:
            if 300 <= reply.status < 400:  # the agent would follow it, to a reply that nothing captures
                log.warning("%s redirects to %a", upstream, reply.headers.get("location"))
                raise BadGateway("engine_redirected", "the engine redirects; give its final URL as --upstream")
            headers_out = [(name.lower(), value) for name, value in without(reply.raw_headers, _ONE_HOP)]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers_out})
            try:
                async for piece in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except aiohttp.ClientError as error:
                # Left unfinished, the response fails for the agent too.
                log.warning("the reply of %s broke off: %a", upstream, str(error))
                return
        await send({"type": "http.response.body", "body": b""})
