"""A trainer that works out its own advantages gets rows from which they come out as ours, or a refusal."""

from dataclasses import replace

import numpy as np
import pytest

from rollstitch import Invalid
from rollstitch.training import to_nemo_rl, to_slime, to_trl, to_verl
from tests.training.rollouts import FITTING, STEPS, chat, fork, masked, routed, step


def as_slime_normalises(rows, step_size, group_size=4, divides=True):
    """By runs of a group's size if the rows are exactly one step, and otherwise all together."""
    runs = np.float32([row["reward"] for row in rows]).reshape(-1, group_size if len(rows) == step_size else len(rows))
    centred = runs - runs.mean(axis=1, keepdims=True)
    return (centred / (centred.std(axis=1, ddof=1, keepdims=True) + 1e-6) if divides else centred).ravel()


def for_slime(trajectories, groups=None, **options):
    return to_slime(
        trajectories, rollout_batch_size=groups or len(trajectories) // 4, n_samples_per_prompt=4, **options
    )


def unlabelled(*groups, estimator=None):
    return [replace(each, group_id=None) for each in step(*groups, estimator=estimator)]


def trained(rows, values):
    return [value for row, value in zip(rows, values, strict=True) if 1 in row["loss_mask"]]


# What slime's own `_post_process_rewards` gave the rows that train, at its default settings.
FROM_SLIME = {
    "uniform": [0] * 7,
    "uniform forests": [0] * 9,
    "whole": [1.5, -0.5, -0.5, -0.5, 0.866, 0.866, -0.866, -0.866, 0, 0, 0, 0],
    "masked": [-1.1547, 0.5773, 0.5773, 1.5, -0.5, -0.5, -0.5],
    "lone": [0, 1.5, -0.5, -0.5, -0.5],
    "forests": [1.1547, 1.1547, -0.5773, -0.5773, -0.8555, -0.8555, -0.4753, -0.4753, -0.0951, 1.4259],
    "too long": [-0.5, -0.5, -0.5, 0.5773, 0.5773],
}


@pytest.mark.parametrize("estimator", ["grpo", None])
@pytest.mark.parametrize("name", STEPS)
def test_slime_s_default_normalisation_gives_our_advantages(name, estimator):
    trajectories = step(*STEPS[name], estimator=estimator)
    rows = for_slime(trajectories, **FITTING)
    assert trained(rows, as_slime_normalises(rows, len(trajectories))) == pytest.approx(FROM_SLIME[name], abs=1e-4)
    assert {row["rollout_id"] for row in rows} == set(range(len(trajectories)))


@pytest.mark.parametrize("estimator", ["grpo", "mean", "rloo"])
@pytest.mark.parametrize("name", STEPS)
def test_slime_keeps_any_estimator_s_advantages_in_any_order_at_any_step_size(name, estimator):
    trajectories = step(*STEPS[name], estimator=estimator)
    for given in (trajectories, trajectories[::2] + trajectories[1::2], trajectories[1:]):
        for step_size in (8, 12, 16):
            rows = for_slime(given, step_size // 4, **FITTING)
            ours = [given[row["index"]].advantage for row in rows]
            for divides in (True, False):
                theirs = as_slime_normalises(rows, step_size, divides=divides)
                assert trained(rows, theirs) == pytest.approx(trained(rows, ours), abs=1e-5)


def test_slime_gets_no_extra_row_that_it_does_not_need():
    assert len(for_slime(step(*STEPS["whole"]))) == 12
    assert len(for_slime(step(*STEPS["uniform"]))) == 8
    assert len(to_slime(step(*STEPS["masked"]), baseline="none")) == 8


def test_slime_logs_the_mean_of_the_real_rewards():
    rewards = [row["metadata"]["raw_reward"] for row in for_slime(step([None, 0, 3, 3]))]
    assert rewards == [2, 0, 3, 3, 2, 2]


def test_slime_s_counterweights_have_routes_when_the_others_do():
    rows = for_slime([routed()[0]], 1)
    assert [row["rollout_routed_experts"].shape for row in rows] == [(5, 1, 2), (1, 1, 2), (1, 1, 2)]


@pytest.mark.parametrize(
    ("trajectories", "options", "error"),
    [
        (step([0, 1000], estimator="mean"), {}, "as large as 500 .* --disable-rewards-normalization"),
        (step([0, 1]), {"first_index": 2}, "in one call"),
        (step([1], estimator=None), {}, "no other of its group is here"),
        ([chat(), chat("bare", advantage=None)], {}, "rollout bare has no advantage"),
        ([chat(), chat("bare", reward=None)], {}, "rollout bare has no reward"),
        (unlabelled([1, 0], [1, 0]), {}, "give each rollout a group_id"),
    ],
)
def test_what_slime_would_normalise_wrongly_is_refused(trajectories, options, error):
    with pytest.raises(Invalid, match=error):
        for_slime(trajectories, 1, **options)


@pytest.mark.parametrize("sizes", [{}, {"rollout_batch_size": 3}, {"n_samples_per_prompt": 4}])
def test_the_size_of_slime_s_step_is_never_guessed(sizes):
    with pytest.raises(Invalid, match="pass its rollout_batch_size= and n_samples_per_prompt="):
        to_slime(step(*STEPS["whole"]), **sizes)


def test_a_group_that_spans_two_of_slime_s_runs_keeps_its_advantages():
    trajectories = step([1, 1, 1, 1, 0, 0, 0, 0])
    rows = for_slime(trajectories)
    assert trained(rows, as_slime_normalises(rows, 8)) == pytest.approx([each.advantage for each in trajectories], 1e-4)


def test_slime_needs_no_group_for_plain_rewards_or_for_advantages_that_are_given():
    trajectories = unlabelled([1, 0], [3, 1], estimator="mean")
    assert [row["reward"] for row in to_slime(trajectories, baseline="critic")] == [1, 0, 3, 1]
    assert [row["reward"] for row in to_slime(trajectories, baseline="none")] == [0.5, -0.5, 1, -1]
    rows = for_slime(trajectories)
    assert trained(rows, as_slime_normalises(rows, 4)) == pytest.approx([0.5, -0.5, 1, -1], 1e-4)


def test_trl_s_num_generations_groups_the_rollouts_that_state_no_group():
    trajectories = unlabelled([1, 0], [None, 3])
    assert to_trl(trajectories, num_generations=2)["reward"] == [1, 0, None, 3]
    assert to_trl(trajectories[1:], num_generations=2, first_index=1)["reward"] == [0, None, 3]
    for given, options in [(trajectories, {}), (trajectories[::3], {"num_generations": 2})]:
        with pytest.raises(Invalid, match="missing_group"):
            to_trl(given, **options)


def test_nemo_rl_s_first_prompts_group_the_rollouts_that_state_no_group():
    assert [each["reward"] for each in to_nemo_rl(unlabelled([1, 0], [3, 1]))] == [1, 0, 3, 1]


@pytest.mark.parametrize(("layout", "field"), [(to_slime, "reward"), (to_verl, "reward_score"), (to_nemo_rl, "reward")])
def test_a_trainer_that_subtracts_nothing_gets_the_advantage_and_a_critic_gets_the_reward(layout, field):
    trajectories = step([("fork", 5), 1], estimator="mean")
    assert [row[field] for row in layout(trajectories, baseline="none")] == [2, 2, -2]
    assert [row[field] for row in layout(trajectories, baseline="critic")] == [5, 5, 1]
    with pytest.raises(Invalid, match="baseline is 'mean'"):
        layout(trajectories, baseline="mean")


def verl_votes(trajectories, **options):
    rows = to_verl(trajectories, **FITTING, **options)
    return [(rollout_id, row["reward_score"]) for rollout_id, row in zip(rows.rollout_ids, rows, strict=True)]


def test_for_verl_a_masked_rollout_has_no_vote_and_one_too_long_keeps_its_own():
    assert verl_votes(step([None, ("long", 3), 1])) == [("r1", 3), ("r2", 1)]


def test_verl_s_lone_survivor_is_its_own_baseline():
    assert verl_votes(step([None, 3])) == [("r0", 3), ("r1", 3)]


def test_a_rollout_without_its_group_is_refused_for_verl_as_it_may_be_the_lone_survivor():
    absent, survivor = step([None, 3])
    with pytest.raises(Invalid, match=r'rollout r1 has no other of its group here.*baseline="none"'):
        to_verl([survivor])
    assert (verl_votes([survivor], baseline="none"), verl_votes([absent], baseline="none")) == ([("r1", 0)], [])


def test_a_forest_s_last_row_for_verl_trains_because_verl_reads_the_advantage_there():
    (row,) = to_verl([fork()], baseline="critic", max_length=4, too_long="leave_out")
    assert row["response_mask"] == [1, 0, 1]


def test_a_placeholder_that_verl_would_count_is_refused():
    assert verl_votes(step([None, 3, 3]), one_row_per_rollout=True) == [("r0", 3), ("r1", 3), ("r2", 3)]
    for trajectories in (step([None, 0, 1]), step([None])):
        with pytest.raises(Invalid, match=r"rollout r0 is masked.*norm_adv_by_std_in_grpo=False"):
            to_verl(trajectories, one_row_per_rollout=True)
    votes = verl_votes(step([None, 0, 1], estimator="mean"), one_row_per_rollout=True, baseline="none")
    assert votes == [("r0", 0), ("r1", -0.5), ("r2", 0.5)]


def test_for_trl_a_masked_rollout_has_no_vote_and_one_too_long_keeps_its_own():
    columns = to_trl(step([None, ("long", 3), 1]), **FITTING)
    assert (columns["reward"], columns["env_mask"]) == ([None, 3, 1], [[0], [0], [1]])


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [0, 1, 2], [0, 2, 3]])
def test_groups_that_are_not_trl_s_runs_of_rows_are_refused(order):
    trajectories = step([1, 0], [1, 0])
    with pytest.raises(Invalid, match="is not among its own group"):
        to_trl([trajectories[index] for index in order])


def test_trl_s_processes_may_share_a_group():
    trajectories = step([1, 0], [1, 0], [1, 0])
    assert to_trl(trajectories[3:], num_generations=2, first_index=3)["reward"] == [0, 1, 0]
    for options in ({"num_generations": 2}, {"num_generations": 4, "first_index": 1}):
        with pytest.raises(Invalid, match="is not among its own group"):
            to_trl(trajectories[3:], **options)


def test_a_masked_rollout_of_no_known_group_keeps_its_place_for_trl():
    assert to_trl([masked(group_id=None), chat()])["reward"] == [None, 1]


def test_a_placeholder_that_trl_s_own_reward_functions_would_score_is_refused():
    assert to_trl([chat(reward=None)])["reward"] == [None]
    with pytest.raises(Invalid, match="rollout masked is left out, and as chat has no reward"):
        to_trl([masked(), chat(reward=None)])


def test_a_masked_rollout_keeps_its_place_for_nemo_rl_under_a_prompt_of_no_group():
    results = to_nemo_rl(step([None, 0, 1]))
    assert [each["response"]["output"][0]["prompt_token_ids"] for each in results] == [[0], [100], [100]]
    assert [each["instance_config"]["mask_sample"] for each in results] == [True, False, False]
    assert [each["reward"] for each in results] == [0, 0, 1]


@pytest.mark.parametrize(
    ("trajectories", "fault"),
    [
        (step([("fork", 1), 0]), "has several samples"),
        (step([("long", 1), 0]), "is too long"),
        ([chat(), *step([1]), chat("twin", group_id="h")], "same prompt as another group"),
        ([chat(group_id="g0"), *step([1])], "another prompt than the rest of its group"),
    ],
)
def test_groups_that_are_not_nemo_rl_s_rows_of_one_prompt_are_refused(trajectories, fault):
    with pytest.raises(Invalid, match=fault):
        to_nemo_rl(trajectories, **FITTING)
