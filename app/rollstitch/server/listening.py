"""What the service and the proxy share as servers: the socket, uvicorn's options, and the line that says where."""

import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from rollstitch.errors import Invalid

_BACKLOG = 4096


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        detail = f"cannot listen on {host}:{port} ({error.strerror}); choose another {flags}"
        raise Invalid("cannot_listen", detail) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def announcer(urls: dict[str, str]) -> Callable[[], None]:
    """Takes the URL of each server by its name. All go in one write, as a reader may leave after the first line."""
    lines = "".join(f"{name} is listening on {url}\n" for name, url in urls.items())
    return lambda: print(lines, end="", flush=True)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, announce: Callable[[], None], grace_seconds: int, **options: Any) -> None:
        """``options`` are further ones of `uvicorn.Config`."""
        self._announce = announce
        config = uvicorn.Config(
            app,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=grace_seconds,
            **options,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()  # only now, so that whoever hears it can stop the server gracefully at once

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A first signal lets requests finish, and the process ends with 0. A second does not wait."""
        self.force_exit, self.should_exit = self.should_exit, True
