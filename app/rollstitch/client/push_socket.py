"""A WebSocket for a steady flow of small pushes, each of which would otherwise cost more in HTTP than in work.

It is only ever a shortcut. Pushes are safe to repeat, so whatever it fails to deliver goes by HTTP, which has the
retries and the errors.
"""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp
import msgpack

from rollstitch.client.connection import Connection
from rollstitch.wire.encoding import LARGEST_SOCKET_MESSAGE

_WORTHWHILE_AFTER = 8  # pushes; also how many go by HTTP before it is tried again
_OPEN_SECONDS = 1


class PushSocket:
    """For one push at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._countdown = self._patience = _WORTHWHILE_AFTER

    async def push(self, content: bytes) -> Any:
        if len(content) <= LARGEST_SOCKET_MESSAGE and (socket := self._socket or await self._open()):
            # Put back only after a whole exchange, so that a late report can never be taken for the next push's.
            self._socket = None
            try:
                with suppress(aiohttp.ClientError, OSError):
                    message = await self._connection.watched(_exchange(socket, content))
                    if message.type is aiohttp.WSMsgType.BINARY:
                        self._socket = socket
                        return msgpack.unpackb(message.data)
            finally:
                if self._socket is not socket:
                    await _hang_up(socket)
        return await self._connection.push(content)

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await _hang_up(socket)

    async def _open(self) -> aiohttp.ClientWebSocketResponse | None:
        self._countdown -= 1
        if self._countdown >= 0:
            return None
        self._countdown = self._patience
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                return await self._connection.open_socket()
        except (aiohttp.ClientError, OSError):  # as behind a load balancer that does not pass WebSockets
            self._countdown = self._patience = 2 * self._patience
            return None


async def _exchange(socket: aiohttp.ClientWebSocketResponse, content: bytes) -> aiohttp.WSMessage:
    await socket.send_bytes(content)
    return await socket.receive()


async def _hang_up(socket: aiohttp.ClientWebSocketResponse) -> None:
    """Without waiting for the server to agree, since it may be frozen."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            await socket.close()
