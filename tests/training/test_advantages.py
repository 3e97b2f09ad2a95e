"""Advantages and whole groups, through ``POST /v1/batches`` on a real server."""

import pytest

from rollstitch import Invalid
from rollstitch.training import advantages as local
from rollstitch.training import to_slime
from tests.assembly.routing import image
from tests.support import call, codes

ONE = [call("a", [1], [2])]
TWO_ROOTS = [*ONE, call("b", [50], [51])]


async def push(client, **rollouts):
    records = [record | {"rollout_id": name} for name, records in rollouts.items() for record in records]
    assert not (await client.push_many(records)).rejected


def rewarded(**rewards):
    return [{"rollout_id": name, "reward": reward} for name, reward in rewards.items()]


def advantages(trajectories):
    return [trajectory.advantage for trajectory in trajectories]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("mean", [-2, -1, 3]), ("rloo", [-3, -1.5, 4.5]), ("grpo", [gap / (7**0.5 + 1e-6) for gap in (-2, -1, 3)])],
)
async def test_each_estimator_follows_its_formula(client, estimator, expected):
    await push(client, a=ONE, b=ONE, c=ONE)
    batch = await client.seal_batch(rewarded(a=0.0, b=1.0, c=5.0), advantage=estimator)
    assert advantages(batch) == pytest.approx(expected, rel=1e-12)


async def test_a_rollout_has_one_vote_however_many_samples_it_has(client):
    await push(client, many=[call(f"c{n}", [n], [9]) for n in range(1, 5)], one=ONE)
    batch = await client.seal_batch(rewarded(many=1.0, one=0.0), mode="forest", advantage="mean")
    assert [(len(each.samples), each.advantage) for each in batch] == [(4, 0.5), (1, -0.5)]


@pytest.mark.parametrize("estimator", ["mean", "grpo", "rloo"])
async def test_masked_and_unrewarded_rollouts_keep_their_place_and_have_no_vote(client, estimator):
    await push(client, a=ONE, masked=TWO_ROOTS, b=ONE, bare=ONE, alone=ONE)
    asked = [*rewarded(a=1.0, masked=0.0, b=1.0, bare=None), {"rollout_id": "alone", "reward": 3.0, "group_id": "g"}]
    batch = await client.seal_batch(asked, advantage=estimator)
    assert [each.rollout_id for each in batch] == ["a", "masked", "b", "bare", "alone"]
    assert advantages(batch) == [0, None, 0, None, 0]


async def test_what_would_be_409_or_410_is_masked_and_has_no_vote(client):
    await push(client, a=ONE, changed=ONE, retired=ONE, b=ONE)
    await client.seal("changed", reward=5.0)
    await client.retire(await client.seal("retired", reward=9.0, group_id="gone"))
    batch = await client.seal_batch(rewarded(a=1.0, changed=7.0, retired=9.0, b=0.0), advantage="mean")
    assert advantages(batch) == [0.5, None, None, -0.5]
    assert [(each.mask_sample, len(each.samples)) for each in batch] == [(False, 1), (True, 0), (True, 0), (False, 1)]
    assert codes(batch[2]) == ["rollout_retired"]


@pytest.mark.parametrize("view", [{"group_size": 3}, {"advantage": "mean"}])
async def test_a_group_with_a_retired_member_is_refused(client, view):
    await push(client, a=ONE, b=ONE, c=ONE)
    asked = [each | {"group_id": "g"} for each in rewarded(a=1.0, b=0.0, c=0.0)]
    await client.retire((await client.seal_batch(asked, **view))[0])
    with pytest.raises(Invalid, match="partial_group: group 'g': a is retired"):
        await client.seal_batch(asked, **view)
    with pytest.raises(Invalid, match="partial_group: group 'g': a is retired"):
        to_slime(await client.seal_batch(asked), rollout_batch_size=1, n_samples_per_prompt=3)


async def test_without_a_group_id_each_task_has_its_own_baseline(client):
    await push(client, a=ONE, b=ONE, c=ONE, d=ONE)
    asked = [each | {"task_id": task} for each, task in zip(rewarded(a=1.0, b=1.0, c=0.0, d=0.0), "xxyy", strict=True)]
    assert advantages(await client.seal_batch(asked, advantage="grpo", group_size=2)) == [0, 0, 0, 0]


@pytest.mark.parametrize("other", [call("a", [7], [2]), call("a", [1], [2], media=[image(0, "A")])])
async def test_unlabelled_rollouts_with_different_prompts_share_no_baseline(client, other):
    await push(client, a=ONE, b=ONE, c=[other], d=[other])
    asked = rewarded(a=1.0, b=1.0, c=0.0, d=0.0)
    with pytest.raises(Invalid, match=r"missing_group: rollouts a and c .* give each rollout a group_id"):
        await client.seal_batch(asked, advantage="mean")
    with pytest.raises(Invalid, match="missing_group: rollouts a and c"):
        local.advantages(await client.seal_batch(asked), "mean")
    grouped = [each | {"group_id": group} for each, group in zip(asked, "gghh", strict=True)]
    assert advantages(await client.seal_batch(grouped, advantage="mean")) == [0, 0, 0, 0]


async def test_groups_named_at_open_count_and_a_partial_one_seals_nothing(client):
    for name, group in {"a": "g", "b": "h", "c": "g", "d": "h"}.items():
        await client.open(name, group_id=group)
    await push(client, a=ONE, b=ONE, c=ONE, d=ONE)
    with pytest.raises(Invalid, match="partial_group: group 'h': 1 in the batch"):
        await client.seal_batch(rewarded(a=9.0, b=9.0, c=9.0), group_size=2)
    assert [(await client.rollout(name)).state for name in "abcd"] == ["open"] * 4
    batch = await client.seal_batch(rewarded(a=1.0, b=10.0, c=0.0, d=20.0), advantage="mean", group_size=2)
    assert advantages(batch) == [0.5, -5, -0.5, 5]


async def test_a_rollout_that_is_masked_only_as_its_samples_are_built_has_no_vote(client):
    whole = [call("a", [1, 2], [3], routed_experts=[[[4]], [[5]]])]
    await push(client, a=whole, gap=[call("a", [1, 2], [3], routed_experts=[[[-1]], [[5]]])], b=whole)
    batch = await client.seal_batch(rewarded(a=1.0, gap=100.0, b=0.0), advantage="mean", require=["routed_experts"])
    assert codes(batch[1]) == ["missing_required"]
    assert advantages(batch) == [0.5, None, -0.5]


async def test_a_rollout_s_advantage_is_in_the_response_format_too(client, http):
    await push(client, a=ONE, b=ONE)
    reply = await http.post("/v1/batches", json={"rollouts": rewarded(a=1.0, b=0.0), "advantage": "rloo"})
    assert [each["advantage"] for each in reply.json()["trajectories"]] == [1, -1]
