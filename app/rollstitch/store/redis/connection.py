"""Reaches one Redis server or a cluster, and turns its failures into ours. No message holds the password."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import hiredis
from redis import Redis, RedisCluster, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, RedisClusterException
from redis.retry import Retry

from rollstitch.errors import Unavailable
from rollstitch.store.protocol import StoreFull, StoreReplaced, UnusableStore

Command = Sequence[Any]
FAILURES = (RedisError, RedisClusterException)


class RedisConnection:
    def __init__(self, url: str) -> None:
        self.where = _without_password(url)
        self.is_cluster = url.partition("://")[0].endswith("+cluster")
        self.is_replaced = False
        kind: Any = RedisCluster if self.is_cluster else Redis
        # The service's clients retry, with a deadline. Retrying long here as well would only hold up the lane.
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "socket_timeout": 60, "socket_connect_timeout": 2}
        try:
            address = url.replace("+cluster", "", 1) if self.is_cluster else url
            self.client: Any = kind.from_url(address, protocol=2, **options)
            is_node = self.is_cluster or self.client.info("cluster").get("cluster_enabled")
        except (*FAILURES, ValueError, TypeError) as error:  # the last two for the URL's options
            raise self.unusable(error) from None
        if is_node and not self.is_cluster:
            raise UnusableStore(f"{self.where} is a node of a cluster; name it as redis+cluster://")

    def unusable(self, error: Exception) -> UnusableStore:
        return UnusableStore(f"cannot use the store at {self.where} ({error}); check --store")

    def refuse_if_replaced(self) -> None:
        if self.is_replaced:
            raise StoreReplaced("Redis was flushed, swapped or rolled back")

    def run(self, *command: Any) -> Any:
        """For a command whose reply needs no conversion, as a hash's does."""
        self.refuse_if_replaced()
        with _reaching():
            if self.is_cluster:
                return self.client.execute_command(*command)
            # Every push and seal comes this way, and the client's own path takes longer than Redis does to answer.
            pool = self.client.connection_pool
            connection = pool.get_connection()
            try:
                connection.send_packed_command([hiredis.pack_command(command)])
                return connection.read_response()
            finally:
                pool.release(connection)

    def run_all(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip to each server. Not atomic: if this raises, any of them may have run."""
        self.refuse_if_replaced()
        with _reaching():
            pipeline = self.client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    def used_memory(self) -> int:
        with _reaching():
            nodes = self.client.get_primaries() if self.is_cluster else []
            servers = [self.client.get_redis_connection(node) for node in nodes] or [self.client]
            return sum(int(server.info("memory")["used_memory"]) for server in servers)


def _without_password(url: str) -> str:
    try:
        parts = urlsplit(url)
        # A password with a bare / ? or # ends the address early, and a piece of it would pass for the host or port.
        if parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@"):
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    except ValueError:
        pass
    raise UnusableStore("--store is no URL of the form redis://[user:password@]host[:port]; percent-encode a password")


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        cause = str(error).rpartition("caused error: ")[2][:200]  # a pipeline's error quotes the command first
        if isinstance(error, OutOfMemoryError) or "OOM command not allowed" in cause:
            raise StoreFull from error
        raise Unavailable("store_unavailable", f"the store failed ({cause}); send this again") from error
