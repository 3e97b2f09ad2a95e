"""Heavy evidence and chat work runs in other processes, so the server goes on whatever becomes of them."""

import asyncio
import json
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from rollstitch import AsyncClient
from rollstitch.chat.conversation import read_conversation
from rollstitch.chat.render import Renderer
from rollstitch.chat.requests import Rendering
from tests.guards.test_callers import HELD, ask
from tests.guards.waiting import metric, status_of, until
from tests.support import call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are read from /proc")
LONG = {"turns": [{"role": role, "content": "word " * 2000} for role in ["user", "assistant"] * 20]}
BUSY = 'rollstitch_queue_depth{queue="workers"}'


def children(server):
    statuses = {}
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            statuses[int(path.parent.name)] = path.read_text()
    return [pid for pid, status in statuses.items() if f"\nPPid:\t{server.process.pid}\n" in status]


@contextmanager
def paused(pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


async def extract(client):
    return (await client.extract_evidence("c", "s", task_id="t")).sha256


async def render(client):
    return await client.chat_examples([LONG])


@pytest.fixture
async def served(start_server, tmp_path):
    server = start_server(tmp_path)
    async with AsyncClient(server.url) as client, httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        await client.push(call("a", [1], [2]))
        await client.seal("r", task_id="t")
        yield server, client, http


@pytest.mark.parametrize("work", [extract, render])
async def test_four_heavy_requests_that_never_end_block_no_probe_push_or_seal(work, served):
    server, client, http = served
    expected, _ = await asyncio.gather(work(client), work(client))
    with paused(children(server)):
        asked = [asyncio.create_task(work(client)) for _ in range(4)]
        await until(lambda: metric(http, BUSY), 4)
        assert await status_of(http, "/readyz") == 200
        await client.push(call("a", [1], [2], rollout_id="other"))
        assert not (await client.seal("other")).mask_sample
        assert not any(task.done() for task in asked)
    assert await asyncio.gather(*asked) == [expected] * 4


async def test_a_caller_who_leaves_frees_the_worker_and_the_budget(served):
    server, client, http = served
    await render(client)
    with paused(children(server)):
        asked = asyncio.create_task(render(client))
        await until(lambda: metric(http, BUSY), 1)
        assert await metric(http, HELD) > 400_000
        asked.cancel()
        await until(lambda: metric(http, BUSY), 0)
        await until(lambda: metric(http, HELD), 0)
    assert await render(client) == list(Renderer(Rendering()).examples(read_conversation(LONG)))


async def test_a_large_prefix_has_the_ids_of_the_server_s_tokenizer(start_server, tmp_path, tokenizer_file):
    async with AsyncClient(start_server(tmp_path, "--tokenizer", str(tokenizer_file)).url) as client:
        large = await client.chat_prefix(LONG, token_ids=True)
        small = await client.chat_prefix({"turns": LONG["turns"][-6:]}, token_ids=True)
    assert large == small
    assert large.token_ids[0] == 257


async def test_replies_count_against_the_budget_until_they_are_read(served):
    server, client, http = served
    evidence = await client.extract_evidence("c" * 200, "s")
    short = {"turns": [{"role": role, "content": "word " * 40} for role in ["user", "assistant"] * 300]}
    for path, body in [
        ("evidence/tables", {"evidence": evidence.to_payload(), "horizon": 100_000}),
        ("chat/examples", {"conversations": [short], "keep_messages": 600}),
        ("chat/examples", {"conversations": [short] * 2, "keep_messages": 300}),
    ]:
        reader, writer = await ask(server, f"POST /v1/{path}", json.dumps(body).encode())
        assert b" 200 " in await reader.readline()
        assert await metric(http, HELD) > 4e6
        writer.transport.abort()
        await until(lambda: metric(http, HELD), 0)
