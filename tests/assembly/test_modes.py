"""Each mode selects among the chains that are left, and a sampled token trains in one sample only."""

import numpy as np
import pytest

from rollstitch import assemble
from tests.assembly.exactness import assert_exact
from tests.assembly.verdicts import chains, dispositions, in_any_order, plain, reasons
from tests.support import call, event, trained_tokens

FORK = [call("a", [1], [2]), call("b", [1, 2, 3], [4]), call("c", [1, 2, 5], [6])]
TITLE = call("title", [50], [51])
DOUBT_BESIDE = [*FORK, call("d", [1, 2, 5], [7])]


def layout(trajectory):
    return [(sample.token_ids.tolist(), sample.loss_mask.astype(int).tolist()) for sample in trajectory.samples]


def test_a_sample_is_flat_and_its_logprobs_are_unshifted():
    records = [
        call("a", [1, 2], [3, 4], generation_log_probs=[-0.5, -0.25]),
        call("b", [1, 2, 3, 4, 5], [6], generation_log_probs=[-2.0]),
    ]
    [sample] = in_any_order(records, reward=0.5).samples
    assert sample.token_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert sample.loss_mask.tolist() == [False, False, True, True, False, True]
    assert sample.logprobs.tolist() == [0, 0, -0.5, -0.25, 0, -2.0]
    assert (sample.token_ids.dtype, sample.loss_mask.dtype, sample.logprobs.dtype) == (np.int32, bool, np.float32)
    assert [(turn.model_call_id, turn.start, turn.end) for turn in sample.turns] == [("a", 2, 4), ("b", 5, 6)]
    assert sample.reward == 0.5


@pytest.mark.parametrize(
    ("records", "expected", "roots", "n_chains"),
    [
        (FORK, {"multiple_chains"}, 1, 2),
        ([FORK[0], TITLE], {"multiple_roots"}, 2, 2),
        ([*FORK, TITLE], {"multiple_roots", "multiple_chains"}, 2, 3),
    ],
)
def test_single_is_the_default_and_masks_for_a_second_root_or_chain(records, expected, roots, n_chains):
    trajectory = in_any_order(records)
    assert reasons(trajectory) == expected
    assert (trajectory.metrics.roots, trajectory.metrics.chains) == (roots, n_chains)


def test_single_stays_all_or_nothing_with_a_terminal():
    assert reasons(in_any_order(FORK, terminal_call_id="b")) == {"multiple_chains"}
    assert reasons(in_any_order(DOUBT_BESIDE, terminal_call_id="b")) == {"unresolved_retry"}


def test_terminal_mode_delivers_one_chain_and_shows_what_it_leaves_out():
    trajectory = in_any_order([*FORK, TITLE], mode="terminal", terminal_call_id="c")
    assert layout(trajectory) == [([1, 2, 5, 6], [0, 1, 0, 1])]
    assert dispositions(trajectory) == {"a": "trained", "b": "not_selected", "c": "trained", "title": "not_selected"}
    assert trajectory.metrics.delivered_fraction == 0.5


def test_terminal_mode_masks_without_a_terminal():
    assert reasons(in_any_order(FORK[:2], mode="terminal")) == {"terminal_not_found"}


@pytest.mark.parametrize("mode", ["terminal", "forest", "per_request"])
def test_quarantined_calls_off_the_terminals_path_are_dropped(mode):
    trajectory = in_any_order(DOUBT_BESIDE, mode=mode, terminal_call_id="b")
    assert trained_tokens(trajectory) == [2, 4]
    assert dispositions(trajectory)["c"] == dispositions(trajectory)["d"] == "quarantined"


@pytest.mark.parametrize("mode", ["forest", "per_request"])
def test_without_a_terminal_any_quarantine_masks_a_forest(mode):
    assert reasons(in_any_order(DOUBT_BESIDE, mode=mode)) == {"unresolved_retry"}


def test_a_shared_call_trains_in_the_first_chain_and_is_context_in_the_others():
    trajectory = in_any_order(FORK, mode="forest", reward=1.0)
    assert layout(trajectory) == [([1, 2, 3, 4], [0, 1, 0, 1]), ([1, 2, 5, 6], [0, 0, 0, 1])]
    assert assert_exact(trajectory, FORK) == ["a", "b", "c"]
    assert [sample.reward for sample in trajectory.samples] == [1.0, 1.0]
    assert trajectory.metrics.delivered_fraction == 1


def test_stripped_reasoning_gives_two_samples_and_the_copied_token_is_context():
    trajectory = in_any_order([call("a", [1], [90, 2]), call("b", [1, 2, 3], [4])], mode="forest")
    assert layout(trajectory) == [([1, 90, 2], [0, 1, 1]), ([1, 2, 3, 4], [0, 0, 0, 1])]


TWO_TREES = [
    call("n", [1], [2]),
    call("a", [1, 2, 3], [4]),
    call("b", [1, 2, 5], [6]),
    call("m", [7], [8]),
    call("z", [7, 8, 1], [9]),
    call("y", [7, 8, 2], [10]),
]


@pytest.mark.parametrize(
    ("terminal", "expected"),
    [
        ({}, [["m", "y"], ["z"], ["n", "a"], ["b"]]),
        ({"terminal_call_id": "b"}, [["n", "b"], ["m", "y"], ["z"], ["a"]]),
    ],
)
def test_the_terminals_chain_comes_first_then_the_others_by_call_ids_from_the_root(terminal, expected):
    assert chains(in_any_order(TWO_TREES, mode="forest", **terminal)) == expected
    per_request = in_any_order(TWO_TREES, mode="per_request", **terminal)
    assert chains(per_request) == [[call_id] for chain in expected for call_id in chain]


def test_per_request_gives_each_call_its_own_prompt_as_context():
    trajectory = in_any_order(FORK, mode="per_request")
    assert layout(trajectory) == [([1, 2], [0, 1]), ([1, 2, 3, 4], [0, 0, 0, 1]), ([1, 2, 5, 6], [0, 0, 0, 1])]


def test_metrics_count_every_captured_call_and_token():
    records = [
        *FORK[:2],
        call("retry", [1, 2, 3], [7, 8]),
        call("empty", [1, 2, 3], []),
        call("title", [50], [51, 52, 53, 54], side_call=True),
    ]
    assert plain(in_any_order(records, terminal_call_id="b").metrics) == {
        "n_calls": 5,
        "roots": 1,
        "chains": 1,
        "quarantined_calls": 0,
        "empty_generation_calls": 1,
        "side_calls": 1,
        "parent_link_failures": 0,
        "generated_tokens_captured": 8,
        "generated_tokens_delivered": 2,
        "delivered_fraction": 0.25,
    }


def test_a_masked_rollout_delivers_nothing_and_calls_nothing_trained():
    trajectory = in_any_order([*FORK[:2], event("lost", "x")])
    assert (trajectory.metrics.generated_tokens_delivered, trajectory.metrics.delivered_fraction) == (0, 0)
    assert dispositions(trajectory)["a"] == dispositions(trajectory)["b"] == "not_selected"


def test_a_call_gets_the_first_disposition_that_applies():
    records = [
        FORK[0],
        event("begin", "w"),
        call("x", [1], [], side_call=True),
        event("cancel", "x"),
        call("y", [1], [], side_call=True),
        call("z", [1], []),
    ]
    found = dispositions(in_any_order(records))
    assert [found[call_id] for call_id in "wxyz"] == ["missing", "cancelled", "side_call", "empty"]


def test_the_facts_come_back_on_the_trajectory():
    trajectory = assemble(FORK[:1], reward=0.0, group_id="g", task_id="t", metadata={"split": "train"})
    assert (trajectory.reward, trajectory.group_id, trajectory.task_id) == (0.0, "g", "t")
    assert trajectory.metadata == {"split": "train"}


def test_a_missing_reward_is_not_zero():
    trajectory = assemble(FORK[:1])
    assert trajectory.reward is None
    assert trajectory.samples[0].reward is None
