"""Whatever becomes of a call that a client was given, its rollout never seals one call short."""

import asyncio
import time

import pytest

from rollstitch import AsyncClient, Unavailable
from tests.support import call, codes, event, trained_tokens

CHAIN = [call("a", [1], [2]), call("b", [1, 2, 3], [4]), call("c", [1, 2, 3, 4, 5], [6])]
REQUEST = {"prompt": [1, 2, 3], "max_tokens": 1, "logprobs": 0, "return_token_ids": True}
CHOICE = {"index": 0, "text": "a", "token_ids": [4], "finish_reason": "length"}
REPLY = {"choices": [CHOICE | {"logprobs": {"tokens": ["a"], "token_logprobs": [-0.5]}}]}


@pytest.fixture
async def other(server, run):
    async with AsyncClient(server.url, run=run) as client:
        yield client


@pytest.mark.parametrize("prompt", [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 9], [1, 2]], ids=["next", "drifted", "forked"])
async def test_a_call_that_goes_on_from_vanished_ones_masks(client, other, prompt):
    await client.push_many(CHAIN)
    await other.delete("r")
    await client.push(call("d", prompt, [8]))
    [why] = (await other.seal("r", mode="forest")).mask_reasons
    assert why.code == "call_missing"
    assert "a call that the store does not have" in why.detail


async def test_an_id_that_is_used_again_from_the_start_does_not(client, other):
    await client.push_many(CHAIN)
    await other.delete("r")
    await client.push(call("x", [1], [2]))
    await client.push(call("y", [1, 2, 3], [7]))
    assert trained_tokens(await other.seal("r")) == [2, 7]


SENDINGS = {
    "push": lambda client: client.push(CHAIN[1]),
    "push_many": lambda client: client.push_many([CHAIN[1]]),
    "push_completion": lambda client: client.push_completion("r", "vllm", REQUEST, REPLY),
}


@pytest.mark.parametrize("is_sent_again", [False, True])
@pytest.mark.parametrize("sending", SENDINGS)
async def test_a_push_that_failed_unnoticed_masks_unless_it_is_sent_again(
    start_server, tmp_path, sending, is_sent_again
):
    server = start_server(tmp_path)
    async with AsyncClient(server.url, retry_seconds=0) as client:
        await client.push(CHAIN[0])
        server.kill()
        await asyncio.wait([unnoticed := asyncio.create_task(SENDINGS[sending](client))])
        server.restart()
        if is_sent_again:
            await SENDINGS[sending](client)
        trajectory = await client.seal("r")
    assert isinstance(unnoticed.exception(), Unavailable)
    assert (trained_tokens(trajectory), codes(trajectory)) == (
        ([2, 4], []) if is_sent_again else ([], ["call_missing"])
    )


@pytest.mark.parametrize("failed", [CHAIN[1], event("lost", "b")], ids=["capture", "event"])
async def test_another_client_s_seal_learns_of_it_by_the_next_push(start_server, tmp_path, failed):
    server = start_server(tmp_path)
    async with AsyncClient(server.url, retry_seconds=0) as client, AsyncClient(server.url) as trainer:
        await client.push(CHAIN[0])
        server.kill()
        with pytest.raises(Unavailable):
            await client.push(failed)
        server.restart()
        await client.push(call("z", [1], [2], rollout_id="another"))
        assert (await trainer.seal("r")).mask_sample


@pytest.mark.parametrize("sending", SENDINGS)
async def test_a_seal_waits_for_every_kind_of_push(client, sending):
    await client.push(CHAIN[0])
    pushing = asyncio.create_task(SENDINGS[sending](client))
    assert trained_tokens(await client.seal("r")) == [2, 4]
    await pushing


async def test_retention_spares_a_rollout_that_is_still_being_written(start_server, tmp_path):
    async with AsyncClient(start_server(tmp_path, "--retention-hours", str(1 / 3600)).url) as client:
        await client.push(call("a", [1], [2], rollout_id="idle"))
        history, deadline = [1], time.monotonic() + 30
        while len((await client.rollouts()).rollouts) > 1 or len(history) == 1:
            assert time.monotonic() < deadline
            await client.push(call(f"c{len(history)}", history, [2]))
            history = [*history, 2]
            await asyncio.sleep(0.1)
        for _ in range(10):
            await client.push(call(f"c{len(history)}", history, [2]))
            history = [*history, 2]
            await asyncio.sleep(0.1)
        assert trained_tokens(await client.seal("r")) == history[1:]
