"""Checks that a Redis deployment cannot lose what it has acknowledged. By default, it can."""

from typing import Any

from redis import Redis, RedisCluster, ResponseError

_DURABLE = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}


def durability_faults(client: Redis | RedisCluster) -> list[str]:
    """Each names a server, a setting and the value that it needs."""
    if isinstance(client, RedisCluster):
        # A replica that takes over may lack acknowledged writes, and any node may become a replica.
        needed = _DURABLE | {"cluster-replica-no-failover": "yes"}
        nodes = sorted(client.get_nodes(), key=lambda node: node.name)  # type: ignore[no-untyped-call]
        faults = [
            f"{node.name}: {fault}" for node in nodes for fault in _unmet(client.get_redis_connection(node), needed)
        ]
        # The map of slots leaves out a replica that is new or down. Its peers still know whether it would take over.
        members: Any = client.cluster_nodes()
        for name in sorted(members.keys() - {node.name for node in nodes}):
            if "slave" in members[name]["flags"] and "nofailover" not in members[name]["flags"]:
                faults.append(f"{name}: cluster-replica-no-failover is no but must be yes")
        return faults
    faults = _unmet(client, _DURABLE)
    replication: Any = client.info("replication")
    if replication["role"] != "master":
        faults.append("it is a replica (replicaof), so name its primary")
    if replication.get("connected_slaves"):
        faults.append("it has replicas, which lag and could be promoted, so detach them (replicaof no one)")
    return faults


def _unmet(server: Redis, needed: dict[str, str]) -> list[str]:
    try:
        found = {name: _setting(server, name) for name in needed}
    except ResponseError:
        return [f"CONFIG GET is refused, so {', '.join(needed)} cannot be checked"]
    return [f"{name} is {found[name]} but must be {value}" for name, value in needed.items() if found[name] != value]


def _setting(server: Redis, name: str) -> str:
    values: Any = server.config_get(name)
    return str(values.get(name, "unknown"))
