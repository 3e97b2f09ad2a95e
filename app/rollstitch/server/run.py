"""Opens the store and serves it until the process is told to stop."""

import socket
from pathlib import Path

import orjson
import uvicorn

from rollstitch.records.errors import Invalid, validated
from rollstitch.records.requests import Facts
from rollstitch.records.wire import LARGEST_SOCKET_MESSAGE
from rollstitch.server.app import create_app
from rollstitch.server.settings import Settings
from rollstitch.server.tuning import tune_process
from rollstitch.service.seal import Sealer
from rollstitch.store.protocol import UnusableStore
from rollstitch.store.sqlite import SqliteStore
from rollstitch.text.tokenizer import Tokenizer


def serve(settings: Settings) -> None:
    """Raises `RollstitchError` if it cannot start."""
    tokenizer = Tokenizer.load(settings.tokenizer) if settings.tokenizer else None
    sealer = _sealer(settings.exclude, tokenizer)
    listener = _listen(settings.host, settings.port)
    try:
        store = SqliteStore(Path(settings.store).expanduser())
    except UnusableStore as error:
        raise Invalid("unusable_store", str(error)) from None
    app = create_app(settings, store, sealer, tokenizer)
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


def _sealer(exclude: str | None, tokenizer: Tokenizer | None) -> Sealer:
    try:
        defaults = validated(Facts, {"exclude": None if exclude is None else orjson.loads(exclude)})
    except orjson.JSONDecodeError as error:
        raise Invalid("invalid_setting", f"--exclude is not JSON ({error}); give an object, in single quotes") from None
    sealer = Sealer(defaults.exclude, tokenizer.decode if tokenizer else None)
    sealer.check(defaults)
    return sealer


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise Invalid(
            "cannot_listen", f"cannot listen on {host}:{port} ({error.strerror}); choose another --port"
        ) from None
