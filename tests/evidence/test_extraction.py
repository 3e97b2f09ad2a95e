import math
import random
from contextlib import closing

import apsw
import pytest

from rollstitch import AsyncClient, Conflict, NotFound
from rollstitch.evidence import extract, flat_table
from rollstitch.store.sqlite.file import FILE_NAME
from tests.evidence.small_store import ROLLOUTS, add, cells, fill
from tests.support import call, event


async def grain(client, table, *columns, **options):
    return cells(flat_table(await client.extract_evidence("c", "s", **options), table), *columns)


async def test_the_bytes_are_the_same_on_every_backend_in_any_order_and_after_retirement(
    evidence, run, location, start_server
):
    async with AsyncClient(start_server(location).url, run=run) as other:
        trajectories = await fill(other, reversed(ROLLOUTS))
        before = await other.extract_evidence("pilot", "rl")
        assert all(await other.retire(*trajectories))
        assert (await other.extract_evidence("pilot", "rl")).to_bytes() == before.to_bytes()
        assert before.strata[0].store_id == (await other.runs()).store_id
        assert (await other.extract_evidence("pilot", "rl", store_label="east")).to_bytes() == evidence.to_bytes()


async def test_public_records_give_the_same_evidence_without_a_server(evidence, client, run):
    records = [await client.rollout(rollout_id) for rollout_id in ROLLOUTS]
    assert extract(records, "east", run, cohort_label="pilot", stage="rl") == evidence
    with pytest.raises(Conflict, match="r1 came twice"):
        extract([*records, records[0]], "east", run, cohort_label="pilot", stage="rl")


async def test_unsealed_rollouts_are_refused_by_name_or_listed(evidence, client):
    await client.open("late")
    with pytest.raises(Conflict, match="not sealed yet: late;"):
        await client.extract_evidence("c", "s")
    assert await grain(client, "left_out", "rollout_id", leave_out_unsealed=True) == [("late",)]
    assert await grain(client, "rollouts", "rollout_id", task_id="neg") == [("r4",), ("r5",)]
    with pytest.raises(NotFound, match="no sealed rollout"):
        await client.extract_evidence("c", "s", task_id="absent")


async def test_promotion_checks_refuse_with_the_figure(evidence, client):
    with pytest.raises(Conflict, match=r"is 7, under min_rollouts 8, .* 0.142857 \(1 of 7\), over"):
        await client.extract_evidence("c", "s", min_rollouts=8, max_masked_share=0.1)
    passed = await grain(client, "strata", "min_rollouts", "max_masked_share", min_rollouts=7, max_masked_share=1 / 7)
    assert passed == [(7, 1 / 7)]


@pytest.mark.parametrize(("table", "column"), [("records", "record"), ("rollouts", "head")])
async def test_a_corrupt_record_is_refused_by_name_and_never_left_out(start_server, tmp_path, table, column):
    async with AsyncClient(start_server(tmp_path).url) as client:
        await fill(client)
        with closing(apsw.Connection(str(tmp_path / FILE_NAME))) as db, db:
            epoch = "(SELECT epoch FROM rollouts WHERE rollout_id = 'r2')"
            db.execute(f"UPDATE {table} SET {column} = zeroblob(40) WHERE epoch = {epoch}")
        with pytest.raises(Conflict, match="store_corrupt: the stored records of r2 fail"):
            await client.extract_evidence("c", "s", leave_out_unsealed=True)


async def test_only_a_finite_number_is_a_gain(client):
    scores = [2, -0.5, 0, True, False, "3", None, [1], math.nan, math.inf, -math.inf]
    for name, score in zip("abcdefghijk", scores, strict=True):
        await add(client, name, [call("a", [1], [2], metadata={"score": score})], reward=9)
    await add(client, "z", [call("a", [1], [2])])
    assert await grain(client, "candidates", "gain", gain_key="score") == [(2.0,), (-0.5,), (0.0,), *[(None,)] * 9]
    assert await grain(client, "candidates", "gain") == [*[(9.0,)] * 11, (None,)]


async def test_a_family_falls_back_to_the_model_and_its_weight_versions(client):
    spans = [{"version": 3, "start": 0, "end": 1}, {"version": "4", "start": 1, "end": 2}]
    records = [
        call("a", [1], [2], model="m", weight_versions=spans[:1]),
        call("b", [1, 2], [3, 4], model="m", weight_versions=spans),
        event("cancel", "c", model="m", metadata={"weight_version": 3}),
        event("cancel", "d", model="m"),
        event("cancel", "e"),
    ]
    await add(client, "r", records, group_id="g")
    assert await grain(client, "candidates", "family") == [("m@3",), ("m@3+4",), ("m@3",), ("m",), ("unknown",)]
    assert await grain(client, "scenes", "scene_id") == [("group:g",)]


async def test_retries_and_empty_replies_share_a_state_and_side_calls_have_none(client):
    records = [
        call("a", [1], [2]),
        call("empty", [1, 2, 3], []),
        call("retried", [1, 2, 3], [4]),
        call("kept", [1, 2, 3], [5]),
        call("title", [7, 7, 7, 7], [8], side_call=True),
        call("after", [1, 2, 3, 5, 6], [7]),
    ]
    await add(client, "r", records, terminal_call_id="kept")
    found = await grain(client, "candidates", "model_call_id", "step", "state_id")
    assert {name: step for name, step, _ in found} == {
        "a": 0,
        "empty": 1,
        "retried": 1,
        "kept": 1,
        "title": 0,
        "after": 2,
    }
    state = {name: state for name, _, state in found}
    assert state["empty"] == state["retried"] == state["kept"] != state["a"] and state["title"] is None
    assert await grain(client, "chains", "root_id", "leaf_id", "ending") == [("r/a", "r/kept", "finished")]


async def test_a_call_with_two_possible_parents_keeps_its_step(client):
    await add(client, "r", [call("a", [1], [2]), call("b", [1], [2]), call("c", [1, 2, 3], [4])])
    assert await grain(client, "states", "step") == [(0,), (1,)]


async def test_chains_that_share_calls_do_not_repeat_them(client):
    spine = [call(f"s{n}", [1] * (2 * n + 1), [1]) for n in range(60)]
    twigs = [call(f"t{n}", [1] * (2 * n + 2) + [2], [3]) for n in range(60)]
    await add(client, "r", spine + twigs, mode="forest")
    assert await grain(client, "chains", "root_id", "last_step") == [("r/s0", n + 1) for n in range(60)]
    assert len(await grain(client, "candidates", "step")) == 120


async def test_mask_reasons_and_breaks_have_tables_without_token_ids(client):
    await add(client, "r", [call("a", [1, 2], [987654]), call("b", [1, 2, 876543, 5], [6])])
    assert await grain(client, "mask_reasons", "rollout_id", "code", "calls") == [("r", "multiple_roots", 2)]
    assert await grain(client, "breaks", "model_call_id", "position", "region") == [("b", 2, "generation")]
    data = (await client.extract_evidence("c", "s")).to_bytes()
    assert b"987654" not in data and b"876543" not in data


async def test_a_run_of_several_batches_gives_the_same_bytes_in_any_order(client, run):
    draw, ids = random.Random(3), [f"r{index}" for index in range(300)]
    pushed = [record | {"rollout_id": name} for name in ids for record in draw.choice(list(ROLLOUTS.values()))[2]]
    pushed += [call("z", [1, 9, 9], [9], rollout_id=name) for name in draw.sample(ids, 30)]
    await client.push_many(pushed)
    await client.seal_batch([{"rollout_id": name, "task_id": name[-1], "reward": draw.random()} for name in ids])
    records = [await client.rollout(name) for name in draw.sample(ids, len(ids))]
    evidence = await client.extract_evidence("c", "s", store_label="east")
    assert extract(records, "east", run, cohort_label="c", stage="s") == evidence
    breaks = sorted((each.rollout_id, at.position, at.cause) for each in records for at in each.breaks)
    assert breaks and sorted(cells(flat_table(evidence, "breaks"), "rollout_id", "position", "cause")) == breaks
    parents = {f"{each.rollout_id}/{c.model_call_id}": c.parent_call_id for each in records for c in each.calls}
    found = cells(flat_table(evidence, "candidates"), "candidate_id", "parent_id")
    assert {name: parent and parent.partition("/")[2] for name, parent in found} == parents
