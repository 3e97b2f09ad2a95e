"""An ASGI app that stands for the engines: it passes a request to one of them, and its reply back.

A request's own text never becomes part of an upstream URL: it only picks one of a fixed set.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import aiohttp
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from rollstitch.asgi import read_body, until_disconnect
from rollstitch.capture.address import ADDRESS, OWN_REQUEST, SOURCE
from rollstitch.capture.apis import APIS, api_at
from rollstitch.capture.asgi import refuse, without
from rollstitch.capture.proxy.fleet import Fleet
from rollstitch.capture.upstream import NotReached
from rollstitch.errors import BadGateway, NotFound, RollstitchError

log = logging.getLogger(__name__)

_ONE_HOP = frozenset(
    b"connection date expect host keep-alive proxy-authenticate proxy-authorization server te trailer "
    b"transfer-encoding upgrade".split()
)
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # engines close an idle connection after 5, and a request sent just then would fail
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Forwarder:
    def __init__(self, fleet: Fleet, generating_paths: Iterable[str], largest_body: int) -> None:
        self._fleet, self._largest_body = fleet, largest_body
        self._served = [("GET", "/v1/models"), *(("POST", path) for path in generating_paths)]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[aiohttp.ClientSession]:
        # Not httpx: its pool walks every connection for each request, which is quadratic in the open streams.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept-encoding", "content-type"),
        ) as self._session:
            yield self._session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises `NotReached` for a request that was prepared for a dead upstream, if another is alive."""
        try:
            await self._serve(scope, receive, send)
        except RollstitchError as error:
            await refuse(send, api_at(scope["path"]), error)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) not in self._served and not scope.get(OWN_REQUEST):
            served = f"{', '.join(map(' '.join, self._served))}, and under a rollout's URL POST {', '.join(APIS)}"
            raise NotFound("not_found", f"the proxy serves only {served}")
        # Without its headers, a body is read as it came, which is how it goes on.
        body = await read_body(Headers(), receive, self._largest_body, "max_request_mb")
        # Dropping the connection is what stops the engine.
        forwarding = asyncio.create_task(self._forward(scope, body, send))
        leaving = asyncio.create_task(until_disconnect(receive))
        try:
            await asyncio.wait([forwarding, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            forwarding.cancel()
            leaving.cancel()
        await asyncio.wait([forwarding])
        if not forwarding.cancelled():
            forwarding.result()

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> None:
        async with await self._request(scope, body) as reply:
            if 300 <= reply.status < 400:  # the agent would follow it, to a reply that nothing captures
                log.warning("%s redirects to %a", reply.url, reply.headers.get("location"))
                raise BadGateway("engine_redirected", "the engine redirects; give its final URL as --upstream")
            headers = [(name.lower(), value) for name, value in without(reply.raw_headers, _ONE_HOP)]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            try:
                while piece := await reply.content.readany():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except aiohttp.ClientError as error:
                # Left unfinished, the response fails for the agent too.
                log.warning("the reply of %s broke off: %a", reply.url, str(error))
                return
        await send({"type": "http.response.body", "body": b""})

    async def _request(self, scope: Scope, body: bytes) -> aiohttp.ClientResponse:
        """Only a request that was never sent goes elsewhere. One that kills its engine would kill them all."""
        headers = [
            (name.decode(), value.decode(errors="replace")) for name, value in without(scope["headers"], _ONE_HOP)
        ]
        while True:
            upstream = scope.get(SOURCE) or self._fleet.choose(scope.get(ADDRESS))
            try:
                return await self._session.request(
                    scope["method"], upstream + scope["path"], headers=headers, data=body or None, allow_redirects=False
                )
            except _NEVER_SENT as error:
                self._fleet.found(upstream, str(error))
                if not self._fleet.has_better_than(upstream):
                    raise _no_answer() from None
                if scope.get(SOURCE):
                    raise NotReached(f"{upstream} is dead") from None
            except (aiohttp.ClientError, TimeoutError) as error:
                log.warning("no answer from %s: %a", upstream, str(error))
                raise _no_answer() from None


def _no_answer() -> BadGateway:
    return BadGateway("engine_unreachable", "the engine did not answer; try again")
