"""Opens the store and serves it until the process is told to stop."""

import socket
from pathlib import Path

import uvicorn

from rollstitch.records.errors import Invalid
from rollstitch.records.wire import LARGEST_SOCKET_MESSAGE
from rollstitch.server.app import create_app
from rollstitch.server.settings import Settings
from rollstitch.server.tuning import tune_process
from rollstitch.service.seal import Sealer
from rollstitch.store.protocol import UnusableStore
from rollstitch.store.sqlite import SqliteStore


def serve(settings: Settings) -> None:
    """Raises `RollstitchError` if it cannot start."""
    listener = _listen(settings.host, settings.port)
    try:
        store = SqliteStore(Path(settings.store).expanduser())
    except UnusableStore as error:
        raise Invalid("unusable_store", str(error)) from None
    app = create_app(settings, store, Sealer(None, None))
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        ws_max_size=LARGEST_SOCKET_MESSAGE,
        ws_per_message_deflate=False,
    )
    tune_process()
    host, port = listener.getsockname()[:2]
    print(f"rollstitch is listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise Invalid(
            "cannot_listen", f"cannot listen on {host}:{port} ({error.strerror}); choose another --port"
        ) from None
