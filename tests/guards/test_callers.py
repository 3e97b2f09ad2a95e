"""Callers that hang up, stall, crowd in or ask for much. None of them holds up the others, or keeps memory."""

import asyncio
import gzip
import json
import resource
import sys
import threading
from contextlib import closing

import apsw
import httpx
import msgpack
import numpy as np
import pytest
from anyio import CapacityLimiter
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from benchmarks.harness.servers import Server, used_bytes
from rollstitch import AsyncClient
from rollstitch.service.service import in_worker
from rollstitch.store.sqlite.file import FILE_NAME
from tests.guards.waiting import metric, status_of, until
from tests.service.wire import JSON, MSGPACK, NDJSON, A, B, outcome, problem, push, seal, send, verdict
from tests.support import call, event

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
FLAGS = ["--max-buffer-mb", "64", "--cache-mb", "16", "--stuck-seconds", "1"]
HELD = "rollstitch_buffered_bytes"
READ = "GET /v1/rollouts/large/trajectory?format=samples&run={run}"


def routed(rollout_id, rows):
    """With 400 bytes of routes a token."""
    experts = np.random.default_rng(0).integers(256, size=(rows, 50, 8), dtype=np.uint8)
    return call("a", range(rows), [7], rollout_id=rollout_id, routed_experts=experts)


async def ask(server, line, body=b"", **headers):
    """Sends a request on a connection of its own, and reads nothing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    headers = {"host": "localhost", "accept": MSGPACK} | ({"content-length": len(body)} if body else {}) | headers
    lines = [f"{line} HTTP/1.1", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    writer.write("\r\n".join([*lines, "", ""]).encode() + body)
    return reader, writer


class Growth:
    def __init__(self, server):
        self._server = Server(server.url, server.process.pid)
        self._server.reset_peak_memory()
        self._before = self._server.peak_memory()

    @property
    def megabytes(self):
        return (self._server.peak_memory() - self._before) / 1e6


@pytest.fixture
async def large(module_server, run):
    async with AsyncClient(module_server.url, run=run) as client:
        await client.push(routed("large", 50_000))
        await client.seal("large")
        yield client


async def test_reads_that_are_abandoned_keep_nothing(module_server, guarded, large, run):
    growth = Growth(module_server)
    for _ in range(40):
        reader, writer = await ask(module_server, READ.format(run=run))
        await reader.readexactly(1000)
        writer.transport.abort()
    await until(lambda: metric(guarded, HELD), 0)
    assert growth.megabytes < 300  # of 800


async def test_stalled_readers_stay_within_the_budget_and_give_way(module_server, guarded, large, run):
    growth = Growth(module_server)
    stalled = [await ask(module_server, READ.format(run=run)) for _ in range(4)]
    await stalled[0][0].readexactly(1)
    waiting = asyncio.create_task(large.trajectory("large"))
    stalled += [await ask(module_server, READ.format(run=run)) for _ in range(60)]
    assert np.array_equal((await waiting).samples[0].routed_experts, routed("large", 50_000)["routed_experts"])
    assert growth.megabytes < 400  # of 1,280
    for _, writer in stalled:
        writer.transport.abort()
    await until(lambda: metric(guarded, HELD), 0)


@pytest.mark.parametrize("drip", [b"", b"1\r\nx\r\n"], ids=["silent", "dripping"])
async def test_an_upload_that_stalls_gives_way(module_server, guarded, run, drip):
    unfinished = b'{"rollout_id": "' + b"x" * 2**26
    line, framing = f"POST /v1/captures?run={run}", {"transfer_encoding": "chunked", "content_type": NDJSON}
    reader, writer = await ask(module_server, line, **framing)
    writer.write(b"%x\r\n%b\r\n" % (len(unfinished), unfinished))
    await until(lambda: metric(guarded, HELD), len(unfinished))
    assert problem(await push(guarded, A)) == (429, "overloaded")
    async with AsyncClient(module_server.url, run=run) as client:
        pushing = asyncio.create_task(client.push(A))
        while (await asyncio.wait([pushing], timeout=0.5))[1]:
            writer.write(drip)
        pushing.result()
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_sockets_take_a_part_of_the_budget_and_pushes_go_on_without_one(module_server, guarded, run):
    growth, sockets = Growth(module_server), []
    message = msgpack.packb(A | {"metadata": {"padding": "x" * 10**6}})
    with pytest.raises(InvalidStatus):
        for _ in range(500):
            sockets.append(await connect(f"{module_server.url.replace('http', 'ws')}/v1/captures?run={run}"))
            await sockets[-1].send(message)
            await sockets[-1].recv()
    assert (len(sockets), outcome(await push(guarded, B))) == (8, (200, 1, 0, []))
    assert growth.megabytes < 64
    await asyncio.gather(*(socket.close() for socket in sockets))
    await until(lambda: metric(guarded, HELD), 0)


async def test_a_batch_far_larger_than_the_budget_is_whole_and_has_its_advantages(module_server, run):
    async with AsyncClient(module_server.url, run=run) as client:
        await client.push_many(routed(f"r{number}", 5000) for number in range(200))
        growth = Growth(module_server)
        asked = [{"rollout_id": f"r{n}", "reward": float(n % 2), "group_id": f"g{n // 2}"} for n in range(200)]
        batch = await client.seal_batch(asked, advantage="mean", group_size=2)
    assert [(each.rollout_id, each.advantage) for each in batch] == [(f"r{n}", n % 2 - 0.5) for n in range(200)]
    assert all(np.array_equal(each.samples[0].routed_experts, batch[0].samples[0].routed_experts) for each in batch)
    assert growth.megabytes < 200  # of 400


async def test_examples_that_are_interrupted_and_asked_for_again_block_nothing(module_server, guarded, run):
    async with AsyncClient(module_server.url, run=run) as client:
        await client.push_many(call("a", range(200_000), [7], rollout_id=f"r{number}") for number in range(12))
        await client.seal_batch([f"r{number}" for number in range(12)])
        for _ in range(3):
            asked = [await ask(module_server, f"POST /v1/chat/rollout-examples?run={run}", b"{}") for _ in range(8)]
            await asked[0][0].readexactly(1)
            for _, writer in asked:
                writer.transport.abort()
        assert len((await client.rollout_examples()).examples) == 12
    await until(lambda: metric(guarded, HELD), 0)


async def test_liveness_fails_while_the_writer_is_stuck(module_server, guarded):
    with closing(apsw.Connection(str(module_server.store / FILE_NAME))) as database:
        database.execute("BEGIN IMMEDIATE")
        pushing = asyncio.create_task(push(guarded, A))
        await until(lambda: status_of(guarded, "/healthz"), 503)
        assert problem(await guarded.get("/readyz")) == (503, "writer_stuck")
    assert (await pushing).status_code == await status_of(guarded, "/healthz") == 200


async def test_a_waiting_seal_whose_caller_left_freezes_nothing(module_server, guarded, run):
    await push(guarded, A)
    body = json.dumps({"expected_calls": 2, "wait_seconds": 600}).encode()
    ended = 'rollstitch_requests_total{route="POST /v1/rollouts/{rollout_id}/seal",status="400"}'
    _, writer = await ask(module_server, f"POST /v1/rollouts/r/seal?run={run}", body)
    await until(lambda: metric(guarded, HELD), len(body))
    writer.close()
    await until(lambda: metric(guarded, ended), 1)
    await push(guarded, B)
    assert (await guarded.get("/v1/rollouts/r")).json()["state"] == "open"


async def test_more_seals_may_wait_than_the_queue_holds_and_another_server_s_pushes_wake_them(start_server, location):
    one, other = start_server(location, "--max-queue", "8"), start_server(location)
    body = json.dumps({"expected_calls": 1, "wait_seconds": 600}).encode()
    waiting = [await ask(one, f"POST /v1/rollouts/r{number}/seal", body) for number in range(6)]
    async with httpx.AsyncClient(base_url=one.url) as near, httpx.AsyncClient(base_url=other.url) as far:
        await until(lambda: metric(near, HELD), 6 * len(body))
        waiting += [await ask(one, f"POST /v1/rollouts/r{number}/seal", body) for number in range(6, 200)]
        await until(lambda: metric(near, HELD), 200 * len(body))
        for number, (reader, writer) in enumerate(waiting[:6]):
            assert (await push(far if number % 2 else near, A | {"rollout_id": f"r{number}"})).status_code == 200
            assert b" 200 " in await asyncio.wait_for(reader.readline(), 30)
            writer.close()
    for _, writer in waiting:
        writer.close()


async def test_a_seal_ends_although_pushes_never_pause(guarded):
    async def keep_pushing(lane):
        for number in range(10_000):
            record = call(f"c{lane}-{number}", [lane, number], [1])
            if (await push(guarded, record)).status_code == 409:
                return
            acknowledged.add(record["model_call_id"])

    acknowledged = {f"first{number}" for number in range(2000)}
    await push(guarded, *(call(call_id, [9, number], [1]) for number, call_id in enumerate(acknowledged)))
    sealed, *_ = await asyncio.gather(seal(guarded, mode="forest"), *map(keep_pushing, range(4)))
    assert {each["model_call_id"] for each in sealed.json()["calls"]} == acknowledged
    assert (await guarded.get("/v1/rollouts/r")).json()["metrics"] == sealed.json()["metrics"]


async def test_a_record_in_pieces_is_stored_once_and_its_room_is_freed(start_server, tmp_path):
    server, record = start_server(tmp_path), routed("r", 100_000)
    async with AsyncClient(server.url) as client:
        await client.push(record)
        server.restart()
        assert (await client.push_many([record])).duplicates == 1
        assert 40e6 < used_bytes(tmp_path) < 45e6
        (stored,) = (await client.captures("r")).records
        assert np.array_equal(stored.routed_experts.experts, record["routed_experts"])
        assert await client.retire(await client.seal("r")) == [True]
        assert used_bytes(tmp_path) < 1e6


async def test_a_record_of_13_million_values_is_stored(start_server, tmp_path):
    rows = 34_000
    experts = b",".join([json.dumps([[1, 2, 3, 4, 5, 6, 7, 8]] * 48, separators=(",", ":")).encode()] * rows)
    body = json.dumps(call("a", range(rows), [7])).encode()[:-1] + b', "routed_experts": [%b]}' % experts
    async with httpx.AsyncClient(base_url=start_server(tmp_path).url, timeout=120) as http:
        assert outcome(await send(http, body, JSON)) == (200, 1, 0, [])
        assert verdict(await seal(http, format="samples", mode="terminal")) == ["terminal_not_found"]


async def test_a_waiting_seal_does_not_keep_out_the_one_upload_that_may_pass_the_budget(start_server, tmp_path):
    async with AsyncClient(start_server(tmp_path, "--max-buffer-mb", "2").url, retry_seconds=0) as client:
        waiting = asyncio.create_task(client.seal("r", expected_calls=1, wait_seconds=60))
        await asyncio.sleep(0.3)
        await client.push(routed("r", 8000))
        assert not (await waiting).mask_sample


async def test_gzip_bodies_count_as_they_are_inflated(module_server, guarded):
    growth, body = Growth(module_server), gzip.compress(b"{}" + b" " * 60_000_000)
    headers = {"content-type": JSON, "content-encoding": "gzip"}
    asks = [guarded.post(f"/v1/rollouts/r{number}/seal", content=body, headers=headers) for number in range(12)]
    assert {reply.status_code for reply in await asyncio.gather(*asks)} == {200, 429}
    assert growth.megabytes < 500  # of 1,440


async def test_a_cancelled_request_keeps_its_worker_until_the_work_ends():
    workers, may_end = CapacityLimiter(1), threading.Event()
    request = asyncio.create_task(in_worker(workers, may_end.wait, 10))
    await asyncio.sleep(0.05)
    request.cancel()
    await asyncio.sleep(0.05)
    assert not workers.available_tokens
    may_end.set()
    await asyncio.wait([request])
    assert request.cancelled() and workers.available_tokens


def test_a_server_raises_its_limit_on_open_files(start_server, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        server = start_server(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 2**16)


async def test_a_loss_that_lands_after_the_seal_is_counted(guarded):
    async def counted():
        lines = (await guarded.get("/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'mask_reasons_total{reason="call_lost"}' in line)

    await push(guarded, A)
    await seal(guarded)
    before = await counted()
    await push(guarded, event("lost", "b"))
    assert await counted() == before + 1
