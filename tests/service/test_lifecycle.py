"""A rollout's life: runs, attempts, facts, events, resends, retirement and deletion."""

import math

import msgpack
import pytest

from tests.service.wire import (
    JSON,
    MSGPACK,
    NDJSON,
    A,
    B,
    C,
    delta,
    get,
    outcome,
    packed_array,
    problem,
    push,
    retire,
    seal,
    send,
    verdict,
)
from tests.support import call, event


async def test_a_writer_from_an_earlier_attempt_never_reaches_the_trajectory(http):
    await push(http, A)
    opened = await http.post("/v1/rollouts", json={"rollout_id": "r", "attempt": "next"})
    assert opened.json()["attempt"] == 1
    await push(http, call("a", [1, 2], [9], attempt=1))
    late = await push(http, A, B, event("lost", "x"), C | {"attempt": 2})
    assert outcome(late) == (409, 0, 0, ["wrong_attempt"] * 4)
    assert (await push(http, B | {"typo": 1})).status_code == 422
    assert problem(await seal(http, attempt=0)) == (409, "wrong_attempt")
    assert problem(await http.post("/v1/rollouts", json={"rollout_id": "r"})) == (409, "wrong_attempt")
    assert verdict(await seal(http, attempt=1)) == [9]


async def test_runs_share_nothing_and_are_deleted_alone(http, run):
    other = {"run": f"{run}-other"}
    await push(http, A)
    await http.post("/v1/rollouts/r/captures", json=[call("a", [1, 2], [9]), B], params=other)
    assert {"run": other["run"], "rollouts": 1} in (await http.get("/v1/runs")).json()["runs"]
    assert verdict(await seal(http)) == [3]
    assert (await http.delete(f"/v1/runs/{other['run']}")).json() == {"deleted": 1}
    assert (await http.get("/v1/rollouts/r", params=other)).status_code == 404
    assert verdict(await seal(http)) == [3]


async def test_opening_again_keeps_the_records_and_labels(http):
    for _ in range(2):
        opened = await http.post("/v1/rollouts", json=[{"rollout_id": "r", "group_id": "g"}, {"rollout_id": "s"}])
        assert [each["attempt"] for each in opened.json()] == [0, 0]
        report = await push(http, A)
    assert outcome(report) == (200, 0, 1, [])
    assert (await seal(http)).json()["group_id"] == "g"


async def test_a_later_seal_may_add_facts_but_not_change_them(http):
    await push(http, A, B)
    first = (await seal(http, terminal_call_id="b")).json()
    assert (await seal(http)).json() == first
    second = (await seal(http, reward=0.0, metadata={"k": 1})).json()
    assert (second["version"], second["snapshot_id"]) == (first["version"] + 1, first["snapshot_id"])
    for change in ({"reward": 1}, {"terminal_call_id": "a"}, {"expected_calls": 2}, {"metadata": {"k": 2}}):
        assert problem(await seal(http, **change)) == (409, "fact_conflict")
    assert (await get(http, "/v1/rollouts/r/trajectory", format="samples")).json() == second


async def test_repeating_a_seal_with_a_nan_in_its_metadata_keeps_the_version(http):
    body = msgpack.packb({"metadata": {"score": math.nan}})
    assert [(await send(http, body, MSGPACK, "/v1/rollouts/r/seal")).json()["version"] for _ in range(2)] == [1, 1]


async def test_a_dry_run_takes_any_facts_and_changes_nothing(http):
    assert verdict(await seal(http, dry_run=True)) == ["no_calls"]
    assert (await http.get("/v1/rollouts/r")).status_code == 404
    await push(http, A)
    assert verdict(await seal(http, dry_run=True, reward=5)) == [3]
    assert problem(await http.get("/v1/rollouts/r/trajectory")) == (409, "rollout_open")
    await push(http, B)
    sealed = await seal(http, reward=1, terminal_call_id="b")
    rehearsed = await seal(http, dry_run=True, reward=2, terminal_call_id="a", mode="terminal")
    assert verdict(rehearsed) == [3]
    assert not await retire(http, rehearsed)
    assert (await seal(http)).json() == sealed.json()


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([event("begin", "b")], ["call_missing"]),
        ([B, event("begin", "b")], [3, 5]),
        ([event("cancel", "b"), event("begin", "b"), B], [3]),
        ([event("lost", "")], ["call_lost"]),
        ([{"kind": "lost", "rollout_id": "r"}], ["call_lost"]),
        ([B | {"typo": 1}], ["call_refused"]),
        ([B | {"typo": 1}, B], [3, 5]),
        ([call("a", [1, 2], [9])], ["conflicting_capture"]),
        ([delta(C, "b", 5)], ["call_missing"]),
        ([delta(C, "b", 5), C, B], [3, 5, 7]),
        ([delta(C, "b", 5), C | {"prompt_token_ids": [1, 2, 3, 4, 5, 8]}, B], ["conflicting_capture"]),
    ],
)
async def test_what_arrives_before_the_seal_decides_it_here_and_where_it_is_exported(http, records, expected):
    await push(http, A, *records)
    assert set(expected) <= set(found := verdict(await seal(http)))
    is_masked = isinstance(expected[0], str)
    assert is_masked or found == expected
    for media_type in (JSON, NDJSON, MSGPACK):
        exported = await http.get("/v1/rollouts/r/captures", headers={"accept": media_type})
        await http.delete("/v1/rollouts/r")
        await send(http, exported.content, media_type)
        again = await seal(http)
        assert again.json()["mask_sample"] if is_masked else verdict(again) == expected


async def test_after_the_seal_new_work_is_refused_and_a_cancel_is_ignored(http):
    await push(http, A)
    sealed = await seal(http)
    assert outcome(await push(http, B, event("begin", "c"), delta(C, "b", 5))) == (409, 0, 0, ["rollout_sealed"] * 3)
    assert (await push(http, event("cancel", "a"))).status_code == 200
    assert (await seal(http)).json() == sealed.json()


@pytest.mark.parametrize(
    ("late", "code"), [(event("lost", "b"), "call_lost"), (call("a", [1, 2], [9]), "conflicting_capture")]
)
async def test_a_loss_or_conflict_after_the_seal_masks_and_outdates_the_snapshot(http, late, code):
    await push(http, A)
    sealed = await seal(http)
    await push(http, late, late)
    assert not await retire(http, sealed)
    again = await seal(http)
    assert (verdict(again), again.json()["version"]) == ([code], 2)
    assert (await http.get("/v1/rollouts/r")).json()["mask_codes"] == [code]


@pytest.mark.parametrize("state", ["open", "sealed", "retired"])
@pytest.mark.parametrize("first", [B, delta(B, "a", 3)])
async def test_a_resend_in_any_encoding_is_a_duplicate(http, state, first):
    await push(http, A, first)
    if state != "open":
        sealed = await seal(http)
        assert state == "sealed" or await retire(http, sealed)
    before = (await http.get("/v1/rollouts/r")).json()
    for media_type in (JSON, NDJSON, MSGPACK):
        resent = [B, delta(B, "a", 3), B | {"model": None, "attempt": 0}]
        assert outcome(await push(http, *resent, media_type=media_type)) == (200, 0, 3, [])
    binary = {
        "prompt_token_ids": packed_array(B["prompt_token_ids"], "int64"),
        "generation_log_probs": packed_array(B["generation_log_probs"], "float32"),
    }
    assert outcome(await push(http, B | binary, media_type=MSGPACK)) == (200, 0, 1, [])
    assert (await http.get("/v1/rollouts/r")).json() == before


async def test_retiring_leaves_the_public_record_and_refuses_late_writers(http):
    await push(http, A)
    sealed = await seal(http, reward=1)
    assert [await retire(http, sealed), await retire(http, sealed)] == [True, True]
    record = await http.get("/v1/rollouts/r")
    assert (record.json()["state"], record.json()["calls"][0]["disposition"]) == ("retired", "trained")
    assert "token_ids" not in record.text
    assert outcome(await push(http, B)) == (409, 0, 0, ["rollout_retired"])
    for reply in (await seal(http), await http.get("/v1/rollouts/r/trajectory")):
        assert problem(reply) == (410, "rollout_retired")


async def test_a_deleted_id_starts_afresh_and_its_old_snapshot_retires_nothing(http):
    await push(http, A, B)
    old = await seal(http, reward=1)
    assert [(await http.delete("/v1/rollouts/r")).json()["deleted"] for _ in range(2)] == [1, 0]
    await push(http, call("a", [1, 2], [9]))
    assert verdict(await seal(http, reward=2)) == [9]
    assert not await retire(http, old)


async def test_a_batch_keeps_its_order_and_masks_what_would_be_refused_alone(http):
    await push(http, *(A | {"rollout_id": name} for name in ("r", "gone", "stale")))
    await retire(http, await seal(http, "gone"))
    asked = [{"rollout_id": name} for name in ("unknown", "r", "gone")] + [{"rollout_id": "stale", "attempt": 3}]
    partial = await http.post("/v1/batches", json={"rollouts": asked, "group_size": 3})
    assert problem(partial) == (422, "partial_group")
    assert (await http.get("/v1/rollouts/r")).json()["state"] == "open"
    batch = (await http.post("/v1/batches", json={"rollouts": asked})).json()["trajectories"]
    found = [[reason["code"] for reason in each["mask_reasons"]] for each in batch]
    assert found == [["no_calls"], [], ["rollout_retired"], ["wrong_attempt"]]
