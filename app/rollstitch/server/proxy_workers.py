"""The proxy's processes, which share one socket. A thread replaces any that dies."""

import logging
import multiprocessing
import socket
import tempfile
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from prometheus_client.multiprocess import mark_process_dead

from rollstitch.capture.settings import ProxySettings
from rollstitch.errors import Unavailable
from rollstitch.server.listening import url_of
from rollstitch.server.proxy_worker import METRICS_FOLDER, work

log = logging.getLogger(__name__)

_SPAWN = multiprocessing.get_context("spawn")  # a fork would copy the service's store and threads
_PAUSE_SECONDS = 0.5  # so that a worker which cannot start does not take a core


class Workers:
    """``variables`` are added to their environment. With a ``log_level``, they log as the service does."""

    def __init__(
        self, settings: ProxySettings, listener: socket.socket, variables: dict[str, str], log_level: str | None = None
    ) -> None:
        self.url = url_of(listener)
        self._settings, self._listener, self._log_level = settings, listener, log_level
        self._metrics = tempfile.TemporaryDirectory(prefix="rollstitch-metrics-", ignore_cleanup_errors=True)
        self._variables = variables | {METRICS_FOLDER: self._metrics.name}
        self._pipes: dict[BaseProcess, Connection] = {}
        self._stop_order, self._stopper = _SPAWN.Pipe(duplex=False)
        self._keeper = threading.Thread(target=self._keep)

    def __enter__(self) -> Self:
        """Returns once all of them serve."""
        try:
            for pipe in [self._launch() for _ in range(self._settings.proxy_workers)]:
                pipe.recv_bytes()
        except BaseException as error:
            self.kill()
            self._drain()
            if isinstance(error, EOFError):
                raise Unavailable("cannot_start", "a worker of the proxy did not start; its error is above") from None
            raise
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.join()

    def stop(self) -> None:
        """They take no new call, and finish those in flight."""
        self._stopper.close()

    def kill(self) -> None:
        self.stop()
        for process in list(self._pipes):
            process.kill()

    def join(self) -> None:
        self._keeper.join()

    def _launch(self) -> Connection:
        Path(self._metrics.name).mkdir(0o700, exist_ok=True)  # a cleaner of temporary files may have removed it
        here, there = _SPAWN.Pipe()
        arguments = self._settings, self._variables, self._log_level, self._listener, there
        with there:
            (process := _SPAWN.Process(target=work, args=arguments)).start()
        self._pipes[process] = here
        return here

    def _keep(self) -> None:
        try:
            self._replace_the_dead()
        finally:
            self._drain()

    def _replace_the_dead(self) -> None:
        while self._stop_order not in wait([self._stop_order, *(process.sentinel for process in self._pipes)]):
            for process in [each for each in self._pipes if not each.is_alive()]:
                self._pipes.pop(process).close()
                mark_process_dead(process.pid, self._metrics.name)  # type: ignore[no-untyped-call]
                log.warning("worker %s of the proxy ended with %s, and is replaced", process.pid, process.exitcode)
            while len(self._pipes) < self._settings.proxy_workers and not self._stop_order.poll(_PAUSE_SECONDS):
                try:
                    self._launch()
                except OSError as error:
                    log.warning("cannot start a worker of the proxy: %s", error)

    def _drain(self) -> None:
        self._listener.close()
        for pipe in self._pipes.values():
            pipe.close()
        for process in self._pipes:
            process.join()
        self._metrics.cleanup()
