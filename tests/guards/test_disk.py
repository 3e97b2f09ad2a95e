import gzip
import os
import resource
import subprocess
import sys
from contextlib import closing

import apsw
import httpx
import pytest

from benchmarks.harness.servers import used_bytes
from rollstitch.ledger.head import Head
from rollstitch.store.sqlite.file import FILE_NAME
from tests.guards.waiting import status_of, until
from tests.service.wire import MSGPACK, NDJSON, A, B, get, packed_array, problem, push, retire, seal, send, verdict

FLAGS = []


def large(name):
    return A | {"rollout_id": name, "prompt_token_ids": packed_array(range(150_000), "int32")}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can change another process's limits")
async def test_a_full_disk_gives_507_serves_reads_loses_nothing_and_recovers(start_server, tmp_path):
    server = start_server(tmp_path, stderr=subprocess.DEVNULL)
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with httpx.AsyncClient(base_url=server.url) as http:
        await push(http, A, A | {"rollout_id": "sealed"})
        await seal(http, "sealed")
        room = (tmp_path / f"{FILE_NAME}-wal").stat().st_size
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, unlimited))

        incompressible = gzip.compress(os.urandom(5 * 2**20), 1)
        spooled = await send(http, incompressible, NDJSON, **{"content-encoding": "gzip"})
        for refused in (await push(http, B), await seal(http), await http.get("/readyz"), spooled):
            assert (problem(refused), refused.headers["retry-after"]) == ((507, "store_full"), "1")
        assert verdict(await get(http, "/v1/rollouts/sealed/trajectory", format="samples")) == [3]
        assert len((await http.get("/v1/rollouts/r/captures")).json()) == 1
        for path in ("/healthz", "/metrics", "/v1/rollouts", "/v1/rollouts/r"):
            assert await status_of(http, path) == 200

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert await status_of(http, "/readyz") == 200
        assert (await push(http, B)).json()["accepted"] == 1
        assert verdict(await seal(http)) == [3, 5]


async def test_retired_space_is_used_again(module_server, guarded):
    async def pages_after_a_step(step):
        names = [f"step{step}-{number}" for number in range(4)]
        await push(guarded, *map(large, names), media_type=MSGPACK)
        assert used_bytes(module_server.store) > 2e6
        for name in names:
            assert await retire(guarded, await seal(guarded, name))
        with closing(apsw.Connection(str(module_server.store / FILE_NAME))) as database:
            return database.execute("PRAGMA page_count").fetchone()[0]

    first, *_, last = [await pages_after_a_step(step) for step in range(3)]
    assert last < 1.1 * first


async def test_retention_deletes_old_rollouts_in_any_state_and_spares_young_ones(start_server, tmp_path):
    server = start_server(tmp_path)
    async with httpx.AsyncClient(base_url=server.url) as http:
        await push(http, *(A | {"rollout_id": name} for name in ("open", "sealed", "retired", "young")))
        await seal(http, "sealed")
        await retire(http, await seal(http, "retired"))
    server.stop()
    with closing(apsw.Connection(str(tmp_path / FILE_NAME))) as database, database:
        for name, stored in database.execute("SELECT rollout_id, head FROM rollouts").fetchall():
            head = Head.read(stored)
            age = (59 if name == "young" else 61) * 60
            head.opened -= age * 10**6
            head.sealed_at, head.retired_at = (at and at - age for at in (head.sealed_at, head.retired_at))
            query = "UPDATE rollouts SET head = ?, opened = ? WHERE rollout_id = ?"
            database.execute(query, (head.stored(), head.opened, name))

    async def remaining():
        return [each["rollout_id"] for each in (await http.get("/v1/rollouts")).json()["rollouts"]]

    async with httpx.AsyncClient(base_url=start_server(tmp_path, "--retention-hours", "1").url) as http:
        await until(remaining, ["young"])
