"""A WebSocket for a steady flow of small pushes, each of which would otherwise cost more in HTTP than in work.

It is only ever a shortcut. Pushes are safe to repeat, so whatever it fails to deliver goes by HTTP, which has the
retries and the errors.
"""

import asyncio
from typing import TYPE_CHECKING, Any

import msgpack

from rollstitch.client.connection import Connection
from rollstitch.wire.encoding import LARGEST_SOCKET_MESSAGE

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_WORTHWHILE_AFTER = 8  # pushes; also how many go by HTTP before it is tried again
_OPEN_SECONDS = 2


class PushSocket:
    """For one push at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._socket: ClientConnection | None = None
        self._countdown = self._patience = _WORTHWHILE_AFTER

    async def push(self, content: bytes) -> Any:
        if len(content) <= LARGEST_SOCKET_MESSAGE and (self._socket or await self._opened()):
            report = await self._exchange(content)
            if report is not None:
                return report
        return await self._connection.push(content)

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await socket.close()

    async def _opened(self) -> bool:
        self._countdown -= 1
        if self._countdown >= 0:
            return False
        from websockets.asyncio.client import connect

        url = self._connection.push_url
        try:
            self._socket = await connect(
                str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
                additional_headers=self._connection.credentials,
                proxy=self._connection.proxy,
                compression=None,
                max_size=None,
                ping_interval=None,
                open_timeout=_OPEN_SECONDS,
                close_timeout=_OPEN_SECONDS,
            )
        except Exception:  # as behind a load balancer that does not pass WebSockets
            self._patience *= 2
        self._countdown = self._patience
        return self._socket is not None

    async def _exchange(self, content: bytes) -> Any:
        # Put back only after a whole exchange, so that a late report can never be taken for the next push's.
        socket, self._socket = self._socket, None
        assert socket is not None
        try:
            async with asyncio.timeout(self._connection.timeout):
                await socket.send(content)
                report = msgpack.unpackb(await socket.recv(decode=False))
            self._socket = socket
            return report
        except Exception:
            return None
        finally:
            if self._socket is None:
                socket.transport.abort()
