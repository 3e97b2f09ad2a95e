"""What the sink stores, and what a freeze says of it."""

import asyncio
import base64
import signal

import numpy as np
import pytest

from tests.gym.support import entry, gym

# isort: split
from rollstitch import AsyncClient, Conflict, Gone, Rejected, Unavailable
from rollstitch.capture.nemo_gym import Sink, Source
from tests.support import call, codes, event, trained_tokens

ROUTES = np.arange(16, dtype="<i2").reshape(4, 2, 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"generation_log_probs": [-0.1234567890123456, -1e-300]},
        {"generation_log_probs": [-0.0, 0.0]},
        {"generation_token_ids": [], "generation_log_probs": []},
        {"routed_experts": ROUTES.tolist()},
        {"routed_experts": (np.arange(20).reshape(5, 2, 2) * 99 - 1).tolist()},
        {"routed_experts": f"nrlre1:int16:4x2x2:{base64.b64encode(ROUTES.tobytes()).decode()}"},
        {"routed_experts": ROUTES[2:].tolist(), "routed_experts_start": 2},
        {"output_items": [{"type": "message", "content": None, "z": 0.1, "a": ["é\0"]}], "token_item_index": 0},
        {"finish_reason": None, "metadata": {"seed": None}, "created_at": 1700000000.123456},
        {"top_logprobs": {"ids": [4, 9], "logprobs": [-0.900390625, -2.0], "counts": [2, 0]}},
        {"prompt_token_ids": [3], "prompt_is_delta": True, "parent_call_id": "a", "parent_resolution": "resolved"},
    ],
)
async def test_an_entry_comes_back_exactly_as_it_was_put(sink, source, fields):
    entries = [
        entry("a", [1], [2], routed_experts=ROUTES[:1].tolist()),
        gym.TokenEntry(**call("b", [1, 2, 3], [4, 5]) | fields),
    ]
    for each in entries * 2:
        await sink.put(each)
    snapshot = await source.freeze("r")
    assert not snapshot.incomplete
    assert list(snapshot.entries) == entries
    assert repr(snapshot.entries[1].generation_log_probs) == repr(entries[1].generation_log_probs)  # -0.0 == 0.0


async def test_another_senders_captures_are_entries_without_what_gym_would_misread(source, client):
    await client.push_many(
        [
            call("a", [1], [2], model=None, routed_experts=ROUTES[:1]),
            call("b", [1, 2, 3], [4, 5], routed_experts=ROUTES),
            call("title", [1, 2, 3, 4, 5, 6], [7], side_call=True),
            call("unheard", [1, 2, 3, 4, 5, 8], [9]),
            event("cancel", "unheard"),
        ]
    )
    first, second = (await source.freeze("r")).entries
    assert (first.model, first.routed_experts) == ("", ROUTES[:1].tolist())
    assert (second.prompt_token_ids, second.routed_experts) == ([1, 2, 3], None)


@pytest.mark.parametrize(
    ("records", "code", "incomplete"),
    [
        ([event("begin", "b")], "call_missing", True),
        ([call("b", [1, 2], [3], parent_call_id="absent")], "call_missing", True),
        ([call("b", [5], [3], prompt_base={"model_call_id": "absent", "length": 2})], "call_missing", True),
        ([event("lost", "b")], "call_lost", True),
        ([call("a", [1], [3])], "conflicting_capture", True),
        ([call("b", [1, 2], [-3])], "call_refused", True),
        ([call("b", [7], [8])], "multiple_roots", False),
        ([call("b", [1], [3])], "unresolved_retry", False),
        ([call("b", [1, 2, 3], [4]), call("c", [1, 2, 5], [6])], "multiple_chains", False),
        ([event("cancel", "a")], "no_trainable_generation", False),
    ],
)
async def test_a_freeze_is_incomplete_only_if_the_records_are_at_fault(source, client, records, code, incomplete):
    await client.push_many([call("a", [1], [2]), *records])
    assert (await source.freeze("r")).incomplete is incomplete
    assert code in codes(await client.seal("r"))


async def test_an_unknown_rollout_freezes_empty_and_gym_masks_it(source):
    snapshot = await source.freeze("r")
    assert (snapshot.entries, snapshot.incomplete) == ((), False)
    assert (await gym.trajectories_from_source("r", source))["mask_sample"]


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_loss_without_a_call_id_masks(sink, source, client, is_frozen):
    await sink.put(entry("a", [1], [2]))
    before = await source.freeze("r") if is_frozen else None
    await sink.mark_incomplete("r")
    assert (await gym.trajectories_from_source("r", source))["mask_sample"]
    assert codes(await client.seal("r")) == ["call_lost"]
    if before:
        assert not await source.drop("r", snapshot_id=before.snapshot_id, version=before.version)


async def test_an_entry_that_the_service_refuses_raises_and_masks(sink, source):
    await sink.put(entry("a", [1], [2]))
    with pytest.raises(Rejected, match="surprise is not a known field"):
        await sink.put(entry("b", [1, 2], [3], surprise=1))
    assert (await source.freeze("r")).incomplete


async def test_no_call_begins_after_the_freeze(sink, source):
    await source.freeze("r")
    with pytest.raises(Rejected, match="rollout_sealed"):
        await sink.begin_call("r", "late")


def once_after(monkeypatch, method, interruption):
    original = getattr(AsyncClient, method)

    async def interrupted(client, *args, **kwargs):
        monkeypatch.setattr(AsyncClient, method, original)
        result = await original(client, *args, **kwargs)
        await interruption(client)
        return result

    monkeypatch.setattr(AsyncClient, method, interrupted)


@pytest.mark.parametrize(("request_before", "is_seen"), [("seal", True), ("captures", True), ("trajectory", False)])
async def test_a_loss_during_a_freeze_is_in_its_verdict_or_stales_its_version(
    sink, source, monkeypatch, request_before, is_seen
):
    await sink.put(entry("a", [1], [2]))
    once_after(monkeypatch, request_before, lambda client: client.push(event("lost", "")))
    raced, settled = await source.freeze("r"), await source.freeze("r")
    assert settled.incomplete
    assert raced.incomplete is is_seen
    assert (raced.version == settled.version) is is_seen


async def test_a_freeze_never_mixes_two_lives_of_an_id(sink, source, monkeypatch):
    async def run_again(client):
        await client.delete("r")
        await client.push(call("a", [1], [9]))
        await client.seal("r")

    await sink.put(entry("a", [1], [2]))
    once_after(monkeypatch, "captures", run_again)
    with pytest.raises(Conflict, match="reopened"):
        await source.freeze("r")


async def test_a_reward_may_follow_the_freeze_and_then_its_trajectory_retires(sink, source, client):
    await sink.put(entry("a", [1], [2]))
    snapshot = await source.freeze("r")
    trajectory = await client.seal("r", reward=1.0)
    assert (trajectory.reward, trained_tokens(trajectory)) == (1.0, [2])
    assert not await source.drop("r", snapshot_id=snapshot.snapshot_id, version=snapshot.version)
    assert await client.retire(trajectory) == [True]
    with pytest.raises(Gone):
        await source.freeze("r")


@pytest.mark.parametrize("seals_first", [False, True])
async def test_a_terminal_is_named_before_the_freeze_or_in_a_dry_run(sink, source, client, seals_first):
    await sink.put(entry("a", [1], [2]))
    await sink.put(entry("b", [1], [3]))
    if seals_first:
        await client.seal("r", terminal_call_id="b")
    snapshot = await source.freeze("r")
    assert (len(snapshot.entries), snapshot.incomplete) == (2, False)
    if not seals_first:
        with pytest.raises(Conflict, match="fact_conflict"):
            await client.seal("r", terminal_call_id="b")
    assert trained_tokens(await client.seal("r", terminal_call_id="b", dry_run=not seals_first)) == [3]
    assert await source.drop("r", snapshot_id=snapshot.snapshot_id, version=snapshot.version)


async def test_a_call_lost_in_an_outage_masks_though_its_loss_was_lost_too(connect, start_server, tmp_path):
    server = start_server(tmp_path)
    sink = connect(Sink, server.url, retry_seconds=0)
    await sink.put(entry("a", [1], [2]))
    await sink.begin_call("r", "b")
    server.stop(signal.SIGKILL)
    failures = await asyncio.gather(
        sink.put(entry("b", [1, 2], [3])), sink.mark_incomplete("r", "b"), return_exceptions=True
    )
    assert [type(failure) for failure in failures] == [Unavailable] * 2
    server.restart()
    snapshot = await connect(Source, server.url).freeze("r")
    assert (len(snapshot.entries), snapshot.incomplete) == (1, True)
