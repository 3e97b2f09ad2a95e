"""One process of the proxy. It serves until its pipe to the parent closes, as it does when the parent dies."""

import multiprocessing
import os
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from rollstitch.capture.settings import ProxySettings
from rollstitch.server.listening import Server
from rollstitch.server.logs import log_as_json
from rollstitch.server.tuning import tune_process

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


class ProxyServer(Server):
    def __init__(self, settings: ProxySettings, announce: Callable[[], None], log_level: str | None = None) -> None:
        """With a ``log_level``, it logs as the service does."""
        from rollstitch.capture.proxy import create_proxy  # prometheus_client reads its variable as it is imported

        logging: dict[str, Any] = {"log_config": None} if log_level else {"log_level": "warning"}
        if log_level:
            log_as_json(log_level)
        super().__init__(create_proxy(settings), announce, settings.drain_seconds, lifespan="on", ws="none", **logging)
        tune_process()


class _Worker(ProxyServer):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal to the whole group comes beside the parent's order, and must not count as a second one."""
        self.should_exit = True


def work(
    settings: ProxySettings, variables: dict[str, str], log_level: str | None, listener: socket.socket, pipe: Connection
) -> None:
    def announce() -> None:
        with suppress(OSError):
            pipe.send_bytes(b"ready")

    def stop_with_parent() -> None:
        pipe.poll(None)
        server.should_exit = True

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(variables)
    server = _Worker(settings, announce, log_level)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])
    if (parent := multiprocessing.parent_process()) and not parent.is_alive():
        shutil.rmtree(variables[METRICS_FOLDER], ignore_errors=True)
