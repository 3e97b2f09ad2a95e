"""Reaches one Redis server or a cluster, and turns its failures into ours. No message holds the password."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import hiredis
from redis import Redis, RedisCluster, RedisError, ResponseError
from redis.backoff import NoBackoff
from redis.exceptions import AskError, OutOfMemoryError, RedisClusterException
from redis.retry import Retry

from rollstitch.errors import Unavailable
from rollstitch.store.protocol import StoreFull, StoreReplaced, UnusableStore

Command = Sequence[Any]
FAILURES = (RedisError, RedisClusterException)
# The service's clients retry, with a deadline. Two timeouts in a row stay well under the default of --stuck-seconds.
_OPTIONS = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": 20, "socket_connect_timeout": 2}


class RedisConnection:
    def __init__(self, url: str) -> None:
        self.where = _without_password(url)
        self.is_cluster = url.partition("://")[0].endswith("+cluster")
        self.is_replaced = False
        self._may_have_moved = False  # whether a cluster's map of slots is in doubt
        kind: Any = RedisCluster if self.is_cluster else Redis
        try:
            address = url.replace("+cluster", "", 1) if self.is_cluster else url
            self.client: Any = kind.from_url(address, **_OPTIONS)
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

    def run_all(self, commands: Sequence[Command]) -> list[Any]:
        """Raw replies, in one round trip to each server. Not atomic: if this raises, any of them may have run.

        The client's own pipeline takes longer than Redis does to answer, and on a cluster it waits for a silent node
        once more for each command.
        """
        self.refuse_if_replaced()
        with _reaching():
            replies = self._exchange_with_cluster(commands) if self.is_cluster else _exchange({self.client: commands})
            for reply in replies:
                if isinstance(reply, ResponseError):
                    raise reply
            return replies

    def _exchange_with_cluster(self, commands: Sequence[Command]) -> list[Any]:
        try:
            if self._may_have_moved:
                self._may_have_moved = False
                self.client.nodes_manager.initialize()
            places = defaultdict(list)
            for place, command in enumerate(commands):
                node = self.client.get_node_from_key(command[3] if command[0] == "EVAL" else command[1])
                places[self.client.get_redis_connection(node)].append(place)
            replies = _exchange({server: [commands[place] for place in own] for server, own in places.items()})
            placed = dict(zip(chain.from_iterable(places.values()), replies, strict=True))
            return [self._followed(command, placed[place]) for place, command in enumerate(commands)]
        except FAILURES:
            self._may_have_moved = True
            raise

    def _followed(self, command: Command, reply: Any) -> Any:
        """A command whose slot has moved, or is moving, did not run. The client follows it, and mends its map."""
        return self.client.execute_command(*command) if isinstance(reply, AskError) else reply

    def used_memory(self) -> int:
        with _reaching():
            nodes = self.client.get_primaries() if self.is_cluster else []
            servers = [self.client.get_redis_connection(node) for node in nodes] or [self.client]
            return sum(int(server.info("memory")["used_memory"]) for server in servers)


def _exchange(commands: Mapping[Any, Sequence[Command]]) -> list[Any]:
    """Writes to every server before it reads from any. An error in a reply is returned in its place."""
    connections = {}
    try:
        for server, own in commands.items():
            connections[server] = connection = server.connection_pool.get_connection()
            connection.send_packed_command([b"".join(hiredis.pack_command(tuple(command)) for command in own)])
        return [_reply(connections[server]) for server, own in commands.items() for _ in own]
    except BaseException:
        for connection in connections.values():
            connection.disconnect()  # or its unread replies would answer the next commands
        raise
    finally:
        for server, connection in connections.items():
            server.connection_pool.release(connection)


def _reply(connection: Any) -> Any:
    try:
        return connection.read_response()
    except ResponseError as error:
        return error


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
        cause = str(error)[:200]
        if isinstance(error, OutOfMemoryError) or "OOM command not allowed" in cause:
            raise StoreFull from error
        raise Unavailable("store_unavailable", f"the store failed ({cause}); send this again") from error
