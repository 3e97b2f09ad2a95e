"""A call's parent is the one it states, if the tokens agree, else the one whose sequence is its longest prefix."""

import pytest

from rollstitch import assemble
from tests.assembly.verdicts import MODES, blamed, chains, dispositions, in_any_order, parents, reasons
from tests.support import call, event, trained_tokens

TWINS = [call("a", [1], [2]), call("b", [1], [2])]


@pytest.mark.parametrize("mode", ["single", "terminal", "forest"])
def test_calls_that_extend_each_other_form_one_chain(mode):
    records = [call("z", [1], [2]), call("m", [1, 2, 3], [4]), call("a", [1, 2, 3, 4, 5], [6, 7])]
    trajectory = in_any_order(records, mode=mode, terminal_call_id="a")
    assert chains(trajectory) == [["z", "m", "a"]]
    assert parents(trajectory) == {"z": None, "m": "z", "a": "m"}
    assert trained_tokens(trajectory) == [2, 4, 6, 7]


def test_a_cut_generation_is_resumed_by_a_prompt_equal_to_its_sequence():
    trajectory = in_any_order([call("a", [1], [2, 3]), call("b", [1, 2, 3], [4])])
    assert chains(trajectory) == [["a", "b"]]
    assert trajectory.samples[0].loss_mask.tolist() == [False, True, True, True]


def test_the_longest_prefix_is_the_parent():
    records = [call("short", [1], [2]), call("long", [1], [2, 3]), call("c", [1, 2, 3, 4], [5])]
    assert parents(in_any_order(records))["c"] == "long"


@pytest.mark.parametrize("prompt", [[1, 2], [1, 2, 4], [1, 3, 4], [9, 1, 2, 3]])
def test_a_prompt_without_the_whole_sequence_at_its_start_is_a_root(prompt):
    trajectory = in_any_order([call("a", [1], [2, 3]), call("b", prompt, [5])])
    assert parents(trajectory) == {"a": None, "b": None}
    assert reasons(trajectory) == {"multiple_roots"}


@pytest.mark.parametrize("other", [2 + 2**8, 2 + 2**16, 2 + 2**24])
def test_ids_that_share_their_low_bytes_are_different_tokens(other):
    assert parents(in_any_order([call("a", [1], [2]), call("b", [1, other, 3], [4])]))["b"] is None


def test_a_branch_that_leaves_another_call_midway_is_continued_like_any_other():
    records = [call("a", [1], [2]), call("b", [1, 3], [4]), call("c", [1, 3, 4], [5])]
    assert parents(in_any_order(records)) == {"a": None, "b": None, "c": "b"}


def test_a_stated_parent_beats_a_longer_prefix():
    records = [call("a", [1], [2]), call("b", [1, 2], [3]), call("c", [1, 2, 3, 4], [5], parent_call_id="a")]
    trajectory = in_any_order(records, mode="terminal", terminal_call_id="c")
    assert chains(trajectory) == [["a", "c"]]
    assert trained_tokens(trajectory) == [2, 5]
    assert trajectory.metrics.parent_link_failures == 0


@pytest.mark.parametrize("stated", ["b", "c"], ids=["itself", "its child"])
def test_a_stated_parent_that_is_no_prefix_is_counted_and_the_parent_is_inferred(stated):
    records = [call("a", [1], [2]), call("b", [1, 2, 3], [4], parent_call_id=stated), call("c", [1, 2, 3, 4], [5])]
    trajectory = in_any_order(records)
    assert chains(trajectory) == [["a", "b", "c"]]
    assert trajectory.metrics.parent_link_failures == 1


def test_stating_a_parent_does_not_mend_drift():
    trajectory = in_any_order([call("a", [1], [2]), call("b", [1, 9, 3], [4], parent_call_id="a")])
    assert reasons(trajectory) == {"multiple_roots"}
    assert trajectory.metrics.parent_link_failures == 1


def test_two_parents_with_the_same_tokens_quarantine_the_call_and_its_descendants():
    trajectory = in_any_order([*TWINS, call("c", [1, 2, 3], [4]), call("d", [1, 2, 3, 4, 5], [6])])
    assert "c" in blamed(trajectory, "ambiguous_parent")
    assert dispositions(trajectory)["c"] == dispositions(trajectory)["d"] == "quarantined"


@pytest.mark.parametrize("mode", MODES)
def test_a_terminal_cannot_tell_which_twin_it_continued(mode):
    trajectory = in_any_order([*TWINS, call("c", [1, 2, 3], [4])], mode=mode, terminal_call_id="c")
    assert "ambiguous_parent" in reasons(trajectory)


def test_equal_sequences_are_ambiguous_wherever_their_prompts_end():
    records = [call("a", [1], [2, 3]), call("b", [1, 2], [3]), call("c", [1, 2, 3, 4], [5])]
    assert "c" in blamed(in_any_order(records), "ambiguous_parent")


def test_a_stated_parent_picks_one_twin_and_its_logprobs():
    twins = [
        call("a", [1], [2], generation_log_probs=[-0.25], created_at=1.0),
        call("b", [1], [2], generation_log_probs=[-0.75], created_at=2.0),
    ]
    trajectory = in_any_order([*twins, call("c", [1, 2, 3], [4], parent_call_id="b", created_at=3.0)])
    assert chains(trajectory) == [["b", "c"]]
    assert trajectory.samples[0].logprobs[1] == -0.75


SET_ASIDE = {
    "cancelled": [call("x", [1, 2, 3], [4]), event("cancel", "x")],
    "side_call": [call("x", [1, 2, 3], [4], side_call=True)],
    "empty": [call("x", [1, 2, 3, 4], [])],
}


@pytest.mark.parametrize("stated", [{}, {"parent_call_id": "x"}], ids=["inferred", "stated"])
@pytest.mark.parametrize("cause", SET_ASIDE)
def test_a_call_that_is_set_aside_is_nobodys_parent(cause, stated):
    trajectory = in_any_order([call("a", [1], [2]), *SET_ASIDE[cause], call("b", [1, 2, 3, 4, 5], [6], **stated)])
    assert chains(trajectory) == [["a", "b"]]
    assert trained_tokens(trajectory) == [2, 6]
    assert dispositions(trajectory)["x"] == cause


def test_a_flagged_title_call_is_counted_and_makes_no_second_root():
    trajectory = in_any_order([call("title", [50], [51], side_call=True), call("a", [1], [2])])
    assert trained_tokens(trajectory) == [2]
    assert (trajectory.metrics.side_calls, trajectory.metrics.roots) == (1, 1)


def test_a_chain_far_deeper_than_the_call_stack_is_linked():
    history = list(range(3000))
    records = [call(f"c{turn}", history[: 2 * turn + 1], [2 * turn + 1]) for turn in range(1500)]
    assert trained_tokens(assemble(records[::-1])) == history[1::2]
