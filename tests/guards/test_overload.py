import asyncio
import time
from contextlib import closing, contextmanager

import apsw

from rollstitch import AsyncClient
from rollstitch.store.sqlite.file import FILE_NAME
from tests.guards.waiting import metric, until
from tests.service.wire import NDJSON, A, B, encoded, outcome, problem, push, seal, send, verdict
from tests.support import trained_tokens

FLAGS = ["--max-queue", "3", "--max-buffer-mb", "1"]
SHED_PUSHES = 'rollstitch_requests_total{route="POST /v1/captures",status="429"}'


@contextmanager
def commits_held_up(server):
    with closing(apsw.Connection(str(server.store / FILE_NAME))) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


async def test_a_full_queue_gives_429_and_the_client_waits_as_told_and_loses_nothing(module_server, guarded, run):
    async with AsyncClient(module_server.url, run=run) as client:
        with commits_held_up(module_server):
            queued = []
            # Reading the metrics takes a place too, so a push may be turned away before the queue is full.
            while await metric(guarded, 'rollstitch_queue_depth{queue="commit"}') < 3:
                queued.append(asyncio.create_task(push(guarded, A)))
                await asyncio.wait(queued[-1:], timeout=0.05)
            shed = await push(guarded, B)
            assert (problem(shed), shed.headers["retry-after"]) == ((429, "overloaded"), "1")
            assert (await guarded.get("/healthz")).status_code == 200
            before, started = await metric(guarded, SHED_PUSHES), time.monotonic()
            queued.append(asyncio.create_task(client.push(B)))
            await until(lambda: metric(guarded, SHED_PUSHES), before + 1)
        await asyncio.gather(*queued)
        assert time.monotonic() - started >= 1
        assert trained_tokens(await client.seal("r")) == [3, 5]


async def test_full_buffers_turn_away_a_newcomer_but_not_the_oldest_request(guarded):
    body, finish = encoded([A | {"metadata": {"padding": "x" * 2**21}}], NDJSON), asyncio.Event()

    async def slowly():
        yield body[:-10]
        await finish.wait()
        yield body[-10:]

    oldest = asyncio.create_task(send(guarded, slowly(), NDJSON))
    await until(lambda: metric(guarded, "rollstitch_buffered_bytes"), len(body) - 10)
    assert problem(await push(guarded, B)) == (429, "overloaded")
    finish.set()
    assert outcome(await oldest) == (200, 1, 0, [])
    await push(guarded, B)
    assert verdict(await seal(guarded)) == [3, 5]
