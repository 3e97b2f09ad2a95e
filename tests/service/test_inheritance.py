"""What a new attempt, a later read and a dry run keep of what was said before."""

import pytest

from tests.support import call, codes

TWO_ROOTS = [call("a", [1], [2]), call("b", [50], [51])]


@pytest.mark.parametrize("attempt", ["next", 3])
async def test_a_new_attempt_keeps_its_labels_but_nothing_of_the_last_one_s_outcome(client, attempt):
    await client.open("r", group_id="g", task_id="t", metadata={"seed": 1, "try": 0})
    await client.seal("r", reward=1.0, metadata={"passed": False})
    await client.open("r", attempt=attempt, metadata={"try": 1})
    again = await client.seal("r")
    assert (again.group_id, again.task_id, again.reward) == ("g", "t", None)
    assert again.metadata == {"seed": 1, "try": 1}


async def test_a_new_attempt_may_move_to_another_group(client):
    await client.open("r", group_id="g")
    await client.open("r", attempt="next", group_id="h")
    assert (await client.rollout("r")).group_id == "h"


async def test_reads_and_later_seals_default_to_the_first_seal_s_mode(client, http):
    await client.push_many(TWO_ROOTS)
    await client.seal("r", mode="forest")
    reads = [await client.trajectory("r"), await client.seal("r", reward=1.0), await client.seal("r", dry_run=True)]
    assert [(each.mode, len(each.samples)) for each in [*reads, *await client.seal_batch(["r"])]] == [("forest", 2)] * 4
    assert len((await http.get("/v1/rollouts/r/trajectory")).json()["samples"]) == 2
    assert (
        await http.get("/v1/rollouts/r/trajectory", params={"run": client.connection.run, "format": "response"})
    ).status_code == 422
    assert codes(await client.trajectory("r", mode="single")) == ["multiple_roots"]


async def test_and_to_its_requirements(client):
    await client.push(TWO_ROOTS[0])
    await client.seal("r", require=["top_logprobs"])
    assert [codes(await client.trajectory("r", **view)) for view in ({}, {"require": []})] == [["missing_required"], []]


async def test_a_dry_run_merges_metadata_as_a_seal_does(client):
    await client.open("r", metadata={"seed": 1})
    for view in ({"dry_run": True}, {}):
        assert (await client.seal("r", metadata={"passed": True}, **view)).metadata == {"seed": 1, "passed": True}


async def test_the_listing_evidence_and_examples_all_read_the_ending(client):
    await client.push_many([call("a", [1], [2], finish_reason="stop"), call("b", [1, 2, 3], [], finish_reason="abort")])
    await client.push(call("a", [1], [2], rollout_id="whole"))
    await client.seal_batch(["r", "whole"])
    assert [each.ending for each in (await client.rollouts()).rollouts] == ["aborted", "completed"]
    evidence = await client.extract_evidence("cohort", "stage")
    assert evidence.strata[0].tables.chains.ending == ("truncated", "finished")
    examples = await client.rollout_examples()
    assert ([each.rollout_id for each in examples.examples], examples.report.left_out) == (["whole"], {"aborted": 1})
