"""Whatever becomes of a call that a client was given, its rollout never seals one call short."""

import asyncio
import itertools
import signal
import threading
import time

import pytest

from rollstitch import AsyncClient, Client, Rejected, Unavailable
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


@pytest.mark.parametrize("refused", [{"typo": 1}, {"attempt": 1}], ids=["invalid", "wrong attempt"])
async def test_a_refusal_in_between_does_not_hide_that_calls_have_vanished(client, other, refused):
    await client.push_many(CHAIN[:2])
    with pytest.raises(Rejected):
        await client.push(call("z", [9], [9], **refused))
    await other.delete("r")
    await client.push(CHAIN[2])
    assert codes(await other.seal("r")) == ["call_missing"]


async def push_reply(client, prompt, token, **fields):
    reply = {"choices": [REPLY["choices"][0] | {"token_ids": [token]}]}
    return await client.push_completion("r", "vllm", REQUEST | {"prompt": prompt}, reply, **fields)


@pytest.mark.parametrize("attempt", [0, 2])
@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_raw_reply_that_goes_on_from_a_vanished_one_masks(client, other, is_deleted, attempt):
    await push_reply(client, [1], 2, attempt=attempt)
    await push_reply(client, [8], 9, attempt=attempt, side_call=True)
    if is_deleted:
        await other.delete("r")
    assert len(await push_reply(client, [1, 2, 3], 4, attempt=attempt)) == 1
    trajectory = await other.seal("r")
    assert (trained_tokens(trajectory), codes(trajectory)) == (([], ["call_missing"]) if is_deleted else ([2, 4], []))


async def test_raw_replies_may_use_an_id_again_from_the_start(client, other):
    await push_reply(client, [1], 2, model_call_id="a")
    await other.delete("r")
    await push_reply(client, [1], 2, model_call_id="x")
    await push_reply(client, [1, 2, 3], 4)
    assert trained_tokens(await other.seal("r")) == [2, 4]


@pytest.mark.parametrize("named", [{}, {"model_call_id": "b"}])
@pytest.mark.parametrize(("asked", "reply"), [(REQUEST, object()), (None, REPLY)], ids=["response", "request"])
async def test_a_raw_reply_that_cannot_be_encoded_masks(client, other, asked, reply, named):
    await client.push(CHAIN[0])
    with pytest.raises(Rejected, match="cannot be encoded"):
        await client.push_completion("r", "vllm", asked, reply, **named)
    assert codes(await other.seal("r")) == ["call_missing"]


async def test_the_records_before_an_iterator_s_error_are_not_lost_in_silence(client):
    def records():
        yield CHAIN[1]
        raise OSError

    await client.push(CHAIN[0])
    with pytest.raises(OSError):
        await client.push_many(records())
    assert codes(await client.seal("r")) == ["call_missing"]


@pytest.fixture
async def after_failing(start_server, tmp_path):
    """A client whose push of these records has failed, with the service back."""
    server = start_server(tmp_path, "--max-record-mb", "1")
    async with AsyncClient(server.url, retry_seconds=0) as client:

        async def after_failing(*records):
            await client.push(CHAIN[0])
            server.kill()
            with pytest.raises(Unavailable):
                await client.push_many(records)
            server.restart()
            return client

        yield after_failing


async def test_an_event_that_failed_arrives_whole(after_failing):
    said = {"reason": "too long", "finish_reason": "length", "created_at": 5.0, "metadata": {"turn": 2}}
    client = await after_failing(event("cancel", "b", **said))
    assert trained_tokens(await client.seal("r")) == [2]
    stored = (await client.captures("r")).records[-1]
    assert {name: getattr(stored, name) for name in said} == said


async def test_a_cancel_does_not_arrive_without_the_tokens_that_failed_with_it(after_failing):
    client = await after_failing(event("cancel", "b", attempt=0), CHAIN[1])
    assert codes(await client.seal("r")) == ["call_missing"]


async def test_an_event_too_large_to_arrive_masks_and_holds_up_no_other(after_failing):
    client = await after_failing(event("cancel", "b", reason="x" * 2**21), CHAIN[2])
    assert codes(await client.seal("r")) == ["call_missing", "call_refused"]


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


@pytest.mark.parametrize("then", ["seal", "push", "close"])
@pytest.mark.parametrize(
    ("method", "arguments"),
    [("push", [CHAIN[1]]), ("push_many", [CHAIN[1:]]), ("push_completion", ["r", "vllm", REQUEST, REPLY])],
)
async def test_a_push_whose_task_is_cancelled_before_it_starts_masks(client, other, method, arguments, then):
    await other.push(CHAIN[0])
    asyncio.create_task(getattr(client, method)(*arguments)).cancel()
    if then == "push":
        await client.push(CHAIN[0] | {"rollout_id": "another"})
    elif then == "close":
        await asyncio.sleep(0)
        await client.close()
    assert codes(await (client if then == "seal" else other).seal("r")) == ["call_missing"]


async def test_a_failed_push_of_endless_records_returns(unused_tcp_port):
    async with AsyncClient(f"http://127.0.0.1:{unused_tcp_port}", retry_seconds=0) as client:
        with pytest.raises(Unavailable):
            await client.push_many(event("begin", f"c{number}") for number in itertools.count())


def test_ctrl_c_ends_a_waiting_seal_and_leaves_its_rollout_open(server, run, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with Client(server.url, run=run) as client:
        client.push(CHAIN[0])
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            client.seal("r", expected_calls=2, wait_seconds=60)
        time.sleep(0.3)
        client.push(CHAIN[1])
        time.sleep(0.2)
        assert client.rollout("r").state == "open"
