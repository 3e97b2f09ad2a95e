"""Durable Redis servers on loopback, alone or as a cluster, that can be killed and started again.

`REDIS_SERVER` names another program to run, such as `valkey-server`.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.harness.servers import REDIS_SERVER, lasting_port, wait_until

_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
    "maxmemory": "0",
    "cluster-replica-no-failover": "yes",
    "save": "",
}
_SLOTS, _NODES = 16384, 3


class Node:
    def __init__(self, directory: Path, *settings: str) -> None:
        directory.mkdir(exist_ok=True)
        self.port, self.bus_port, self._log = lasting_port(), lasting_port(), directory / "log"
        place = {"bind": "127.0.0.1", "port": self.port, "cluster-port": self.bus_port, "dir": directory}
        flags = [part for name, value in (_SETTINGS | place).items() for part in (f"--{name}", str(value))]
        self._command = [REDIS_SERVER, *flags, "--logfile", str(self._log), *settings]
        self.client = Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0))

    def start(self) -> None:
        self._log.write_text("")
        self.process = subprocess.Popen(self._command)
        wait_until(self._is_ready, f"{REDIS_SERVER} to start; see {self._log}")

    def _is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"{REDIS_SERVER} exited:\n{self._log.read_text()}")
        return "Ready to accept connections" in self._log.read_text()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def meet(self, other: "Node") -> None:
        self.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, other.bus_port)


@contextmanager
def running_node(directory: Path, *settings: str) -> Iterator[Node]:
    node = Node(directory, *settings)
    try:
        node.start()
        yield node
    finally:
        node.kill()


@dataclass(frozen=True, slots=True)
class Deployment:
    url: str
    nodes: list[Node]

    def configure(self, name: str, value: object) -> None:
        for node in self.nodes:
            node.client.config_set(name, value)

    def reset(self) -> None:
        for name, value in _SETTINGS.items():
            self.configure(name, value)
        for node in self.nodes:
            node.client.flushall()

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def start(self) -> None:
        for node in self.nodes:
            node.start()


@contextmanager
def one_server(directory: Path, *settings: str) -> Iterator[Deployment]:
    with running_node(directory, *settings) as node:
        yield Deployment(f"redis://127.0.0.1:{node.port}", [node])


@contextmanager
def cluster(directory: Path, *settings: str) -> Iterator[Deployment]:
    with ExitStack() as running:
        nodes = [
            running.enter_context(running_node(directory / str(number), "--cluster-enabled", "yes", *settings))
            for number in range(_NODES)
        ]
        for number, node in enumerate(nodes):
            first, end = (_SLOTS * each // _NODES for each in (number, number + 1))
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", first, end - 1)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            for other in nodes[:number]:
                node.meet(other)
        wait_until(
            lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes),
            "the cluster",
            RedisError,
        )
        yield Deployment(f"redis+cluster://127.0.0.1:{nodes[0].port}", nodes)
