"""Answers that take long: a crowd of seals that wait, and a service that is slow or frozen."""

import asyncio
import signal
import time

import pytest

from rollstitch import AsyncClient, Unavailable
from tests.client.test_habits import output_of
from tests.service.wire import A, B, chat
from tests.support import codes, trained_tokens


def test_a_crowd_of_waiting_seals_holds_up_neither_a_complete_rollout_nor_the_pushes(server, run):
    script = f"""
import asyncio, resource, rollstitch
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
async def main():
    async with rollstitch.AsyncClient({server.url!r}, run={run!r}) as client:
        names, waiting = [f"r{{number}}" for number in range(400)], {{"expected_calls": 1, "wait_seconds": 600}}
        seals = [asyncio.create_task(client.seal(name, **waiting)) for name in names]
        await client.push({A!r})
        assert not (await client.seal("r", **waiting)).mask_sample and not any(seal.done() for seal in seals)
        await asyncio.gather(*(client.push({A!r} | {{"rollout_id": name}}) for name in names))
        print(sum(not trajectory.mask_sample for trajectory in await asyncio.gather(*seals)))
asyncio.run(main())
"""
    assert output_of(script) == "400\n"


@pytest.mark.parametrize("earlier", [1, 12], ids=["by HTTP", "by WebSocket"])
async def test_a_frozen_service_fails_a_push_and_a_waiting_seal_long_before_the_timeout(
    start_server, tmp_path, earlier
):
    server = start_server(tmp_path)
    *records, last = chat(earlier + 1)
    async with AsyncClient(server.url, retry_seconds=2, timeout=3600) as client, asyncio.timeout(60):
        for record in records:
            await client.push(record)
        server.process.send_signal(signal.SIGSTOP)
        calls = [client.push(last), client.seal("other", expected_calls=1, wait_seconds=3600)]
        for failure in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(failure, Unavailable)
            assert "stopped answering" in failure.detail
        server.process.send_signal(signal.SIGCONT)
        await client.push(last)
        assert len(trained_tokens(await client.seal("r"))) == earlier + 1


async def test_a_seal_may_wait_longer_than_the_patience_even_while_its_caller_blocks_the_loop(server, run):
    async with AsyncClient(server.url, run=run, retry_seconds=0) as client:
        seal = asyncio.create_task(client.seal("r", expected_calls=1, wait_seconds=7))
        await asyncio.sleep(0.6)
        time.sleep(3)  # noqa: ASYNC251
        assert codes(await seal) == ["call_missing", "no_calls"]


async def test_a_push_on_a_slow_link_may_take_longer_than_the_patience(server, run):
    async def copy(reader, writer, pause):
        while data := await reader.read(2**12):
            writer.write(data)
            await asyncio.sleep(pause)
        writer.close()

    async def slow_link(reader, writer):
        from_service, to_service = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, to_service, 0.1), copy(from_service, writer, 0))

    async with await asyncio.start_server(slow_link, "127.0.0.1", 0) as link:
        url = f"http://127.0.0.1:{link.sockets[0].getsockname()[1]}"
        async with AsyncClient(url, run=run, retry_seconds=0) as client:
            await client.push(A | {"metadata": {"padding": "x" * 40 * 2**12}})
            await client.push(B)
            assert trained_tokens(await client.seal("r")) == [3, 5]
