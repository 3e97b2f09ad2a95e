import asyncio
import signal

import httpx
import pytest

from tests.guards.waiting import status_of, until
from tests.service.wire import NDJSON, A, B, C, encoded, outcome, problem, push, seal, send, verdict


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_straight_after_the_announcement_exits_with_0(start_server, tmp_path, how):
    assert start_server(tmp_path).stop(how) == 0


async def test_a_push_in_flight_finishes_and_a_waiting_seal_is_told_to_ask_again(start_server, tmp_path):
    server, finish = start_server(tmp_path), asyncio.Event()

    async def slowly():
        yield encoded([A], NDJSON)
        await finish.wait()
        yield encoded([B], NDJSON)

    async def state_of_the_other():
        return (await http.get("/v1/rollouts/other")).json().get("state")

    async with httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        pushing = asyncio.create_task(send(http, slowly(), NDJSON))
        await until(lambda: status_of(http, "/v1/rollouts/r"), 200)
        # The other rollout seals at once, which shows that the batch is waiting.
        batch = {"rollouts": [{"rollout_id": "r", "expected_calls": 3}, {"rollout_id": "other"}], "wait_seconds": 600}
        sealing = asyncio.create_task(http.post("/v1/batches", json=batch))
        await until(state_of_the_other, "sealed")
        server.process.terminate()
        assert problem(await sealing) == (503, "stopping")
        finish.set()
        assert outcome(await pushing) == (200, 2, 0, [])
    assert server.process.wait(timeout=30) == 0

    async with httpx.AsyncClient(base_url=start_server(tmp_path).url) as http:
        await push(http, C)
        assert verdict(await seal(http, expected_calls=3)) == [3, 5, 7]
