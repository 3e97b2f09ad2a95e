"""Both clients against a real server."""

import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from types import MappingProxyType

import numpy as np
import pytest
from msgpack import Unpacker

from rollstitch import AsyncClient, Capture, Client, Conflict, Gone, NotFound, Rejected, Trajectory, Unavailable
from rollstitch.records.replies import read_reply
from tests.service.wire import A, B, C, chat
from tests.support import call, codes, event, trained_tokens


class Unconvertible:
    """Like a tensor that is still on its device."""

    def __array__(self, *_, **__):
        raise RuntimeError("copy it to the host first")


@pytest.fixture
def bodies(client, monkeypatch):
    sent, push = [], client.connection.push
    monkeypatch.setattr(client.connection, "push", lambda body: sent.append(body) or push(body))
    return sent


async def test_concurrent_pushes_share_a_request_but_not_a_refusal(client, bodies):
    results = await asyncio.gather(*map(client.push, [A, B, C | {"typo": 1}]), return_exceptions=True)
    assert [type(result) for result in results] == [type(None), type(None), Rejected]
    assert len(bodies) == 1
    assert (results[2].status, results[2].detail[:13]) == (422, "record (r/c):")


async def test_two_requests_share_the_load_and_a_rollout_keeps_to_one(client, bodies):
    records = [record | {"rollout_id": name} for record in (A, B, C) for name in "wxyz"]
    await asyncio.gather(*map(client.push, records))
    requests = [[each["rollout_id"] + each["model_call_id"] for each in Unpacker(BytesIO(body))] for body in bodies]
    assert sorted(requests) == [["wa", "ya", "wb", "yb", "wc", "yc"], ["xa", "za", "xb", "zb", "xc", "zc"]]


async def test_only_a_prompts_new_tail_is_sent(client, bodies):
    prompt = list(range(10_000))
    await client.push(call("a", prompt, [1]))
    await client.push(call("b", [*prompt, 1, 2], [3]))
    assert len(bodies[1]) < 1000 < len(bodies[0])
    assert (await client.seal("r")).samples[0].token_ids.tolist() == [*prompt, 1, 2, 3]


@pytest.mark.parametrize("reused", [[], [call("a", [8, 8], [8], side_call=True)]])
async def test_a_stale_memory_heals_after_someone_else_deletes_the_rollout(client, http, reused):
    await client.push(A)
    await http.delete("/v1/rollouts/r")
    await http.post("/v1/captures", json=reused)
    await asyncio.gather(client.push(B), client.push(C))
    last = (await client.captures("r", call_ids=["c"])).records[-1]
    assert [*last.prompt_token_ids, *last.generation_token_ids] == [1, 2, 3, 4, 5, 6, 7]


async def test_a_new_attempt_does_not_lean_on_the_old_one(client):
    await client.push(A)
    attempt = (await client.open("r", "next")).attempt
    with pytest.raises(Rejected, match="wrong_attempt") as refusal:
        await client.push(C)
    assert refusal.value.status == 409
    await client.push(B | {"attempt": attempt})
    assert trained_tokens(await client.seal("r")) == [5]


async def test_a_chain_that_comes_after_the_seal_is_refused_in_one_request(client, bodies):
    await client.seal("r")
    report = await client.push_many(chat(20))
    assert [each.code for each in report.rejected] == ["rollout_sealed"] * 20
    assert len(bodies) == 1


@pytest.mark.parametrize(
    "record",
    [
        B | {"attempt": 1, "metadata": {"k": object()}},
        B | {"attempt": 1, "model": "\ud800"},
        B | {"attempt": 1, "model_call_id": "é", "metadata": {"k": {1}}},
        B | {"attempt": np.int64(1), "metadata": {"k": 2**70}},
        B | {"attempt": 1, "generation_log_probs": Unconvertible()},
        event("lost", "a", attempt=1, reason=OSError()),
        event("lost", None, attempt=1, reason=OSError()),
    ],
)
async def test_a_record_that_cannot_be_encoded_masks_its_rollout_and_spares_its_neighbours(client, record):
    results = await asyncio.gather(client.push(A | {"attempt": 1}), client.push(record), return_exceptions=True)
    assert results[0] is None
    assert "cannot be encoded" in results[1].detail
    assert codes(await client.seal("r")) == ["call_refused"]


async def test_any_mapping_can_be_pushed(client):
    await client.push(MappingProxyType(A))
    assert trained_tokens(await client.seal("r")) == [3]


async def test_a_push_is_retried_across_a_restart(start_server, tmp_path):
    server = start_server(tmp_path)
    async with AsyncClient(server.url) as client, AsyncClient(server.url, retry_seconds=0) as impatient:
        await client.push(A)
        server.kill()
        with pytest.raises(Unavailable):
            await impatient.push(B)
        await asyncio.gather(client.push(B), asyncio.to_thread(server.restart))
        assert trained_tokens(await client.seal("r")) == [3, 5]


def test_the_blocking_client_does_the_whole_job_from_many_threads(server, run):
    with Client(server.url, run=run) as client, ThreadPoolExecutor(4) as threads:
        list(threads.map(client.push, chat(12)))
        # A delta that overtakes its base also leaves a `begin` for it.
        assert sum(isinstance(record, Capture) for record in client.captures("r").records) == 12
        (trajectory,) = client.seal_batch([{"rollout_id": "r", "reward": 1.0}])
        assert trained_tokens(trajectory) == trained_tokens(client.trajectory("r")) == list(range(5000, 5012))
        assert len(trajectory.response["output"]) == 12
        with pytest.raises(Conflict):
            client.seal("r", reward=2.0)
        assert client.retire(trajectory) == [True]
        assert client.rollout("r").state == client.rollouts().rollouts[0].state == "retired"
        with pytest.raises(Gone):
            client.trajectory("r")
        assert client.delete_run() == 1
        with pytest.raises(NotFound):
            client.rollout("r")


def test_a_client_loads_no_server_and_no_unused_feature_and_lets_the_interpreter_exit_unclosed(server, run):
    script = f"""
import sys, rollstitch
client = rollstitch.Client({server.url!r}, run={run!r})
client.push({A!r})
client.seal("r")
assert not {{"fastapi", "starlette", "uvicorn", "httpx", "rollstitch.chat", "rollstitch.evidence"}} & set(sys.modules)
assert client.chat_prefix and "rollstitch.chat" in sys.modules and "rollstitch.evidence" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=20)
    assert (result.returncode, result.stderr) == (0, "")


async def test_a_sealed_trajectory_is_what_a_full_validation_of_the_reply_gives(client):
    await client.push_many([A | {"temperature": 1, "metadata": {"k": [1]}}, B, event("cancel", "z")])
    sealed = await client.seal("r")
    reply = await client.connection.call("GET", "/v1/rollouts/r/trajectory", query={"format": "samples"})
    checked = read_reply(Trajectory, reply)
    assert (sealed.calls, sealed.samples[0].turns) == (checked.calls, checked.samples[0].turns)
    assert pickle.loads(pickle.dumps(sealed)).samples[0].turns[0].metadata == {"k": [1]}
