"""What agents and trainers do to a client: change records, give up waiting, start new event loops, fork."""

import asyncio
import subprocess
import sys
from http import HTTPStatus

import numpy as np
import pytest

from rollstitch import Capture, Client, NotFound, Rejected, Unavailable, assemble
from tests.service.wire import A, B, C, chat
from tests.support import call, codes, trained_tokens


async def test_a_record_is_stored_as_it_was_when_push_was_called(client):
    history, metadata = [1, 2], {"turn": 0}
    pushing = asyncio.create_task(client.push(A | {"prompt_token_ids": history, "metadata": metadata}))
    history += [3, 4]
    metadata["turn"] = 1
    await pushing
    (sample,) = (await client.seal("r")).samples
    assert (sample.token_ids.tolist(), sample.turns[0].metadata) == ([1, 2, 3], {"turn": 0})


async def test_a_delta_that_must_be_sent_again_does_not_reread_a_reused_record(client, http):
    def through_one_dict():
        record = {}
        for each in (B, C):
            record.update(each)
            yield record

    await client.push(A)
    await http.delete("/v1/rollouts/r")
    assert (await client.push_many(through_one_dict())).accepted == 2
    await client.push(A)
    assert trained_tokens(await client.seal("r")) == [3, 5, 7]


async def abandon_pushes(client, records):
    """The second waits behind the first, and nobody waits for either."""
    for record in records:
        pushing = asyncio.create_task(client.push(record))
        await asyncio.sleep(0)
        pushing.cancel()


async def test_a_seal_does_not_overtake_pushes_that_were_abandoned_or_have_yet_to_start(client):
    await abandon_pushes(client, [A, B])
    pushing = asyncio.create_task(client.push(C))
    assert trained_tokens(await client.seal("r")) == [3, 5, 7]
    await pushing


async def test_a_delete_does_not_overtake_pushes(client):
    await abandon_pushes(client, [A, B])
    await client.delete("r")
    await client.close()
    with pytest.raises(NotFound):
        await client.rollout("r")


async def test_a_seal_fails_with_a_push_that_it_waited_for(client, monkeypatch):
    async def unreachable(_):
        await asyncio.sleep(0.01)
        raise Unavailable("unreachable", "no answer")

    await client.push(A)
    monkeypatch.setattr(client.connection, "push", unreachable)
    await abandon_pushes(client, [B])
    with pytest.raises(Unavailable):
        await client.seal("r")
    assert (await client.rollout("r")).state == "open"


def test_one_client_serves_event_loops_in_turn_and_at_once(server, run):
    script = f"""
import asyncio, concurrent.futures, rollstitch
client = rollstitch.AsyncClient({server.url!r}, run={run!r})
records = {list(chat(24))!r}
for record in records[:4]:
    asyncio.run(client.push(record))
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    list(threads.map(lambda record: asyncio.run(client.push(record)), records[4:]))
print(asyncio.run(client.seal("r")).metrics.generated_tokens_delivered)
"""
    assert output_of(script) == "24\n"


def test_a_blocking_client_works_on_both_sides_of_a_fork(server, run):
    script = f"""
import os, signal, sys, warnings, rollstitch
warnings.simplefilter("ignore", DeprecationWarning)
client = rollstitch.Client({server.url!r}, run={run!r})
client.push({A!r})
for records in ([], [{B!r}]):
    if not os.fork():
        signal.alarm(10)
        list(map(client.push, records))
        sys.exit()
    assert os.wait()[1] == 0
client.push({C!r})
print(client.seal("r").metrics.generated_tokens_delivered)
"""
    assert output_of(script) == "3\n"


def test_a_fork_while_other_threads_push_hangs_neither_side(server, run):
    script = f"""
import itertools, os, signal, sys, threading, warnings, rollstitch
warnings.simplefilter("ignore", DeprecationWarning)
client, done = rollstitch.Client({server.url!r}, run={run!r}), threading.Event()
sys.setswitchinterval(1e-5)
def keep_pushing(name):
    for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        client.push({A!r} | {{"rollout_id": name, "model_call_id": f"c{{number}}", "prompt_token_ids": [7] * 50_000}})
threads = [threading.Thread(target=keep_pushing, args=[f"t{{number}}"]) for number in range(4)]
for thread in threads:
    thread.start()
statuses = set()
for number in range(12):
    if not os.fork():
        signal.alarm(10)
        client.push({A!r} | {{"rollout_id": f"child{{number}}"}})
        sys.exit() if number % 4 == 0 else os._exit(0)
    statuses.add(os.wait()[1])
done.set()
for thread in threads:
    thread.join()
print(statuses, len(client.rollouts().rollouts))
"""
    assert output_of(script) == "{0} 16\n"


def test_a_fork_waits_for_a_thread_that_logs_under_the_clients_lock():
    """Making an event loop logs, and a fork takes the lock of logging too."""
    script = """
from rollstitch.client.lock import LOCK
import logging, os, signal, threading, time
signal.alarm(10)
is_held = threading.Event()
def log_under_the_lock():
    with LOCK:
        is_held.set()
        time.sleep(0.2)
        logging.getLogger("new")
threading.Thread(target=log_under_the_lock).start()
is_held.wait()
if not os.fork():
    os._exit(0)
print(os.wait()[1])
"""
    assert output_of(script) == "0\n"


@pytest.mark.parametrize("turns", range(1, 5))
async def test_a_client_goes_on_after_its_loop_s_tasks_are_cancelled(client, turns):
    await client.push(A)
    others = asyncio.all_tasks()
    pushes = []
    for _ in range(turns):
        pushes.append(asyncio.create_task(client.push(B)))
        await asyncio.sleep(0)
    for task in asyncio.all_tasks() - others:
        task.cancel()
    async with asyncio.timeout(20):
        await client.push(call("z", [9], [9], side_call=True))
        trajectory = await client.seal("r")
        await client.close()
    assert codes(trajectory) == ["call_missing"] or trained_tokens(trajectory) == [3, 5]


def test_a_steady_flow_that_is_never_closed_ends_quietly_with_its_loop(server, run):
    script = f"""
import asyncio, rollstitch
async def main(client):
    for record in {list(chat(12))!r}:
        await client.push(record)
asyncio.run(main(kept := rollstitch.AsyncClient({server.url!r}, run={run!r})))
asyncio.run(main(rollstitch.AsyncClient({server.url!r}, run={run!r})))
"""
    assert output_of(script) == ""


def output_of(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=50)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_closed_client_connects_again(server, run):
    client = Client(server.url, run=run)
    for record in (A, B):
        with client:
            client.push(record)
    with client:
        assert trained_tokens(client.seal("r")) == [3, 5]


@pytest.mark.parametrize(
    "fields",
    [
        {"attempt": np.int64(0), "created_at": np.float32(5), "side_call": np.False_},
        {"weight_versions": ({"version": np.int64(3), "start": 0, "end": np.uint32(1)},)},
        {"metadata": {"score": np.float32(0.5)}, "output_items": ({"type": "message"},)},
        {"metadata": {"status": HTTPStatus.OK}, "output_items": [{"type": np.str_("message")}]},
    ],
)
async def test_assemble_takes_the_numpy_scalars_and_tuples_that_a_client_does(client, fields):
    record = call("a", [1], [2], **fields)
    await client.push(record)
    served, offline = await client.seal("r"), assemble([record])
    assert trained_tokens(served) == trained_tokens(offline) == [2]
    assert served.samples[0].turns == offline.samples[0].turns


def test_assemble_checks_a_capture_that_was_changed_after_it_was_made():
    capture = Capture(**A)
    assert assemble([capture.model_copy(update={"prompt_token_ids": [7]})]).samples[0].token_ids.tolist() == [7, 3]
    capture.generation_log_probs = np.array([5], np.float32)
    assert "call_refused" in codes(assemble([capture]))


async def test_a_dumped_capture_is_the_same_record(client):
    mask = {"ids": [3], "counts": [1]}
    capture = Capture(
        **A,
        sampling_mask=mask,
        top_logprobs=mask | {"logprobs": A["generation_log_probs"]},
        routed_experts=[[[1]], [[2]]],
    )
    report = await client.push_many([capture, capture.model_dump()])
    assert (report.accepted, report.duplicates) == (1, 1)


async def test_one_item_in_place_of_a_list_is_not_taken_apart(client):
    await client.push(call("c1", [1], [2], rollout_id="10"))
    assert [record.model_call_id for record in (await client.captures("10", call_ids="c1")).records] == ["c1"]
    assert [trajectory.rollout_id for trajectory in await client.seal_batch("10")] == ["10"]
    with pytest.raises(Rejected, match=r"it is a list; .* push_many"):
        await client.push([A])


async def test_two_clients_fill_one_rollout(client, server, run):
    with Client(server.url, run=run) as other:
        for turn, record in enumerate(chat(8)):
            await (client.push(record) if turn % 2 else asyncio.to_thread(other.push, record))
    assert trained_tokens(await client.seal("r")) == list(range(5000, 5008))
