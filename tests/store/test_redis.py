"""What the Redis store refuses to open, and how it fails."""

import signal
from contextlib import suppress

import pytest

from benchmarks.harness.servers import wait_until
from rollstitch.errors import Unavailable
from rollstitch.ledger.log import LogRow
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import FORMAT_VERSION, Change, Filing, Key, Seen, StoreFull, UnusableStore

FILING = Filing(b"head", 1, [])
on_both = pytest.mark.parametrize("backend", ["redis", "cluster"])


def refusal(url, **options):
    with pytest.raises(UnusableStore) as raised:
        open_store(url, **options)
    return str(raised.value)


@on_both
@pytest.mark.parametrize(
    ("name", "risky", "safe"),
    [
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
    ],
)
def test_a_setting_that_could_lose_records_is_named_unless_durability_is_waived(
    empty_redis, backend, name, risky, safe
):
    redis = empty_redis(backend)
    redis.nodes[-1].client.config_set(name, risky)
    message = refusal(redis.url)
    assert f"{redis.nodes[-1].port}" in message
    assert f"{name} is {risky} but must be {safe}" in message
    assert message.count("must be") == 1
    assert "--waive-durability" in message
    open_store(redis.url, waive_durability=True).probe()


def test_a_replica_and_a_primary_that_has_one_are_refused(start_redis):
    primary = start_redis()
    replica = start_redis("redis", "--replicaof", "127.0.0.1", str(primary.nodes[0].port))
    wait_until(lambda: primary.nodes[0].client.info("replication")["connected_slaves"], "the replica")
    assert "it has replicas" in refusal(primary.url)
    assert "it is a replica" in refusal(replica.url)


def test_a_cluster_whose_nodes_may_fail_over_is_refused(empty_redis):
    redis = empty_redis("cluster")
    redis.nodes[1].client.config_set("cluster-replica-no-failover", "no")
    assert f":{redis.nodes[1].port}: cluster-replica-no-failover is no but must be yes" in refusal(redis.url)


def test_a_new_replica_that_would_take_over_in_a_cluster_is_refused(empty_redis, start_redis):
    from redis import ResponseError

    redis = empty_redis("cluster")
    (new,) = start_redis("redis", "--cluster-enabled", "yes", "--cluster-replica-no-failover", "no").nodes
    primary_id, new_id = (node.client.execute_command("CLUSTER MYID") for node in (redis.nodes[0], new))

    def is_known_to(node):
        return "slave" in node.client.cluster("NODES").get(f"127.0.0.1:{new.port}", {}).get("flags", "")

    for node in redis.nodes:
        new.meet(node)
    wait_until(
        lambda: new.client.execute_command("CLUSTER REPLICATE", primary_id), "the new node to join", ResponseError
    )
    try:
        wait_until(lambda: all(map(is_known_to, redis.nodes)), "the new replica to be known")
        assert f":{new.port}: cluster-replica-no-failover is no but must be yes" in refusal(redis.url)
    finally:
        new.kill()
        for node in redis.nodes:
            node.client.execute_command("CLUSTER FORGET", new_id)


def test_a_server_that_hides_its_settings_needs_the_waiver(start_redis):
    redis = start_redis("redis", "--rename-command", "CONFIG", "")
    assert "CONFIG GET is refused" in refusal(redis.url)
    open_store(redis.url, waive_durability=True).probe()


def test_a_url_of_the_wrong_kind_is_refused(empty_redis):
    assert "name it as redis+cluster://" in refusal(empty_redis("cluster").url.replace("+cluster", ""))
    assert "check --store" in refusal(empty_redis().url.replace("redis", "redis+cluster"))


def test_a_store_of_a_newer_format_is_refused(empty_redis):
    redis = empty_redis()
    redis.nodes[0].client.hset("rollstitch:meta", "format", FORMAT_VERSION + 1)
    assert f"has format {FORMAT_VERSION + 1}" in refusal(redis.url, waive_durability=True)


@pytest.mark.parametrize("scheme", ["redis", "redis+cluster"])
@pytest.mark.parametrize("password", ["sesame", "sesame/x", "sesame?x", "x#sesame", "[sesame", "x@sesame"])
def test_a_refusal_never_shows_the_password(empty_redis, scheme, password):
    message = refusal(empty_redis().url.replace("redis://", f"{scheme}://user:{password}@"))
    assert "--store" in message
    assert "sesame" not in message


def test_a_percent_encoded_password_opens_the_store(start_redis):
    redis = start_redis("redis", "--requirepass", "open/sesame")
    open_store(redis.url.replace("//", "//:open%2Fsesame@")).probe()


@on_both
def test_a_full_server_clears_a_log_whatever_shares_the_batch(empty_redis, backend):
    redis = empty_redis(backend)
    store, key = open_store(redis.url), Key("run", "old")
    store.commit([Change(key, Seen(), 1, [LogRow(b"entry", b"payload")], FILING)])
    redis.configure("maxmemory", 1)
    new = [Change(Key("run", f"new{n}"), Seen(), n, [LogRow(b"entry")], FILING) for n in range(10, 300)]
    with pytest.raises(StoreFull):
        store.commit(new)
    with suppress(StoreFull):  # on a cluster, the other slots still refuse
        store.commit([*new, Change(key, Seen(1, 1, 1), 2, [LogRow(b"remnant")], FILING)])
    assert open_store(redis.url).read({key: Seen()}, 10**6)[0].entries == [b"remnant"]


def test_deleting_every_rollout_leaves_no_key_behind(empty_redis):
    redis = empty_redis()
    store, key = open_store(redis.url), Key("run", "r")
    at_first = set(redis.nodes[0].client.keys())
    store.commit([Change(key, Seen(), 1, [LogRow(b"entry", b"payload")], FILING, b"record", {"open": 1})])
    store.commit([Change(key, Seen(1, 1, 1), 0, [], totals={"open": -1})])
    assert set(redis.nodes[0].client.keys()) == at_first


def first_changes(count):
    return [
        Change(Key("run", f"r{n}"), Seen(), n + 1, [LogRow(b"r%d" % n)], FILING, totals={"n": 1}) for n in range(count)
    ]


def assert_holds(store, changes):
    found = store.read({change.key: Seen() for change in changes}, 1)
    assert [each.entries for each in found] == [[change.rows[0].entry] for change in changes]
    assert (store.totals("run"), store.runs()) == ({"n": len(changes)}, {"run": len(changes)})


@on_both
def test_a_frozen_node_costs_a_request_at_most_two_timeouts(empty_redis, backend):
    """Each timeout ends a connection, so the new ones that the node finds on waking count them."""

    def connections():
        node.client.connection_pool.disconnect()  # so that this one queues behind them
        return node.client.info("stats")["total_connections_received"]

    redis, changes = empty_redis(backend), first_changes(300)
    node, store = redis.nodes[0], open_store(f"{redis.url}?socket_timeout=0.5")
    store.commit(changes)
    for request in (store.probe, store.runs, store.size, lambda: store.commit(changes)):
        before = connections()
        node.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(Unavailable):
                request()
        finally:
            node.process.send_signal(signal.SIGCONT)
        assert connections() - before - 1 <= 2
    assert_holds(store, changes)


def test_a_store_follows_slots_that_move_to_another_node(start_redis):
    redis, changes = start_redis("cluster"), first_changes(300)
    stores = [open_store(redis.url) for _ in range(3)]
    stores[0].commit(changes)
    source, target = redis.nodes[:2]
    source_id, target_id = (node.client.execute_command("CLUSTER MYID") for node in (source, target))
    slots = {source.client.cluster("KEYSLOT", key) for key in source.client.scan_iter()}
    for slot in slots:
        target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        source.client.migrate("127.0.0.1", target.port, source.client.cluster("GETKEYSINSLOT", slot, 1000), 0, 10_000)
    assert_holds(stores[0], changes)  # on their way
    for slot in slots:
        for node in (target, source, redis.nodes[2]):
            node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
    assert_holds(stores[1], changes)
    source.kill()
    with pytest.raises(Unavailable):
        stores[2].probe()
    stores[2].probe()
