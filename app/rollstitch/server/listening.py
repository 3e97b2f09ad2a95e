"""What the service and the proxy share as servers: the socket, uvicorn's options, and the line that says where."""

import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from rollstitch.errors import Invalid

_BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        detail = f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        raise Invalid("cannot_listen", detail) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class AnnouncingServer(uvicorn.Server):
    def __init__(self, name: str, url: str, app: ASGIApp, **options: Any) -> None:
        """``options`` are further ones of `uvicorn.Config`."""
        self._announcement = f"{name} is listening on {url}"
        config = uvicorn.Config(
            app,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            **options,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Only now, so that whoever reads it can stop the server gracefully at once.
        print(self._announcement, flush=True)
