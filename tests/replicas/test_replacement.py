"""A server whose store is flushed, swapped or rolled back under it says so, and acknowledges nothing more."""

import shutil
from contextlib import closing

import httpx
import pytest

from rollstitch.ledger.log import LogRow
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Change, Filing, Key, Seen, StoreReplaced
from rollstitch.store.sqlite.file import FILE_NAME
from tests.service.wire import A, B, outcome, problem, push, seal

REPLACED = (503, "store_replaced")
on_both = pytest.mark.parametrize("backend", ["redis", "cluster"])
by_either = pytest.mark.parametrize("first", ["readyz", "push"])


async def assert_refuses_until_restarted(server, replace, first):
    async with httpx.AsyncClient(base_url=server.url, headers={"connection": "close"}) as http:
        assert outcome(await push(http, A)) == (200, 1, 0, [])
        assert (await http.get("/readyz")).status_code == 200
        replace()
        noticed = await (http.get("/readyz") if first == "readyz" else push(http, B))
        assert problem(noticed) == REPLACED
        assert "restart" in noticed.json()["detail"]
        for reply in await push(http, A), await seal(http), await http.get("/readyz"), await http.get("/v1/runs"):
            assert problem(reply) == REPLACED
        assert [(await http.get(path)).status_code for path in ("/healthz", "/metrics")] == [200, 200]
        server.restart()
        assert (await http.get("/readyz")).status_code == 200


def delete_the_file(folder):
    (folder / FILE_NAME).unlink()


def delete_the_wal(folder):
    (folder / f"{FILE_NAME}-wal").unlink()


def put_a_copy_in_its_place(folder):
    shutil.copytree(folder.rename(folder.with_name("old")), folder)


def copy_another_store_over_the_file(folder):
    open_store(str(other := folder.with_name("other"))).close()
    shutil.copyfile(other / FILE_NAME, folder / FILE_NAME)


@by_either
@pytest.mark.parametrize(
    "replace",
    [shutil.rmtree, delete_the_file, delete_the_wal, put_a_copy_in_its_place, copy_another_store_over_the_file],
)
async def test_an_embedded_store_that_lost_its_files_is_noticed(start_server, tmp_path, replace, first):
    server = start_server(tmp_path / "store")
    await assert_refuses_until_restarted(server, lambda: replace(server.store), first)


@on_both
@by_either
async def test_a_flushed_redis_is_noticed(start_server, empty_redis, backend, first):
    redis = empty_redis(backend)
    await assert_refuses_until_restarted(start_server(redis.url), redis.reset, first)


def opening(name):
    return Change(Key("run", name), Seen(), 1, [LogRow(b"entry")], Filing(b"head", 1, []))


def test_checkpoints_and_a_neighbour_that_comes_and_goes_replace_nothing(tmp_path):
    store = open_store(str(tmp_path))
    for number in range(1, 4):
        size = (tmp_path / FILE_NAME).stat().st_size
        with closing(open_store(str(tmp_path))) as neighbour:
            rows = [LogRow(b"entry", bytes(2**20))] * 40
            neighbour.commit([Change(Key("run", f"r{number}"), Seen(), number, rows, Filing(b"head", 1, []))])
        assert (tmp_path / FILE_NAME).stat().st_size > size
        store.probe()
    assert store.runs() == {"run": 3}


@pytest.mark.parametrize("node", range(3))
def test_one_flushed_node_is_noticed_even_after_another_server_has_started_on_it(empty_redis, node):
    redis = empty_redis("cluster")
    store = open_store(redis.url)
    redis.nodes[node].client.flushall()
    open_store(redis.url).probe()
    with pytest.raises(StoreReplaced):
        store.probe()


@on_both
def test_a_commit_writes_nothing_to_another_store_at_the_same_address(empty_redis, backend):
    redis = empty_redis(backend)
    store = open_store(redis.url)
    redis.reset()
    other = open_store(redis.url)
    with pytest.raises(StoreReplaced):
        store.commit([opening("r")])
    assert other.runs() == {}


@pytest.mark.parametrize("role", ["writer", "reader"])
def test_a_redis_restored_from_a_backup_is_noticed_by_each_server_that_saw_more(empty_redis, role):
    redis = empty_redis()
    client, key = redis.nodes[0].client, Key("run", "r")
    stores = {"writer": open_store(redis.url), "reader": open_store(redis.url)}
    stores["writer"].commit([opening("r")])
    backup = {name: client.dump(name) for name in client.scan_iter()}
    stores["writer"].commit([Change(key, Seen(1, 1, 1), 1, [LogRow(b"lost")])])
    stores["reader"].read({key: Seen()}, 10**6)
    client.flushall()
    for name, value in backup.items():
        client.restore(name, 0, value)
    with pytest.raises(StoreReplaced):
        stores[role].read({key: Seen(1, 2, 2)}, 10**6)
    assert open_store(redis.url).read({key: Seen()}, 10**6)[0].entries == [b"entry"]
