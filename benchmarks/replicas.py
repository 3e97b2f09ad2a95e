"""Servers that can be killed and started again hundreds of times.

Each is forked from a process that has imported rollstitch but never opened a store, so a start is quick and still
has to recover the store for itself.
"""

import multiprocessing
import os
import random
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from multiprocessing.connection import Connection

from rollstitch import AsyncClient

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["rollstitch.server.run"])
_unused_ports = random.SystemRandom().sample(range(20_000, 32_000), 12_000)


def lasting_port() -> int:
    """A free port below those that the system hands out, so that it stays free while its server is down."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := _unused_ports.pop())):
            return port


def _serve(store: str, port: int, output: Connection) -> None:
    from rollstitch.server.run import serve
    from rollstitch.server.settings import Settings

    os.dup2(output.fileno(), sys.stdout.fileno())
    serve(Settings(host="127.0.0.1", port=port, store=store, log_level="error"))


class Replica:
    def __init__(self, store: str) -> None:
        self._store, self._port = store, lasting_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def launch(self) -> None:
        self._output, writer = _FORKS.Pipe(duplex=False)
        with writer:
            self._process = _FORKS.Process(target=_serve, args=(self._store, self._port, writer), daemon=True)
            self._process.start()

    def await_listening(self) -> None:
        if b"listening" not in os.read(self._output.fileno(), 4096):
            raise RuntimeError("the server did not start; its error is above")

    def start(self) -> None:
        self.launch()
        self.await_listening()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._output.close()


@asynccontextmanager
async def replicas_of(store: str, count: int) -> AsyncIterator[tuple[list[Replica], list[AsyncClient]]]:
    """Servers that start at once, and for each a client that never retries."""
    replicas = [Replica(store) for _ in range(count)]
    async with AsyncExitStack() as running:
        for replica in replicas:
            replica.launch()
            running.callback(replica.kill)
        for replica in replicas:
            replica.await_listening()
        clients = [AsyncClient(replica.url, retry_seconds=0, timeout=60) for replica in replicas]
        yield replicas, [await running.enter_async_context(client) for client in clients]
