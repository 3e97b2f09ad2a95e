"""Of the calls that answer one prompt at most one is kept, and only when the records show which."""

import pytest

from tests.assembly.verdicts import MODES, blamed, chains, dispositions, in_any_order, reasons
from tests.support import call, event, trained_tokens

WITHOUT_TERMINAL = ["single", "forest", "per_request"]


def at(time, *args, **fields):
    return call(*args, created_at=float(time), **fields)


def rollback(first=0, continued=0, second=0):
    """`b` is continued by `d`; `c` answers the prompt of `b` too. The arguments are their times."""
    return [
        call("a", [1], [2]),
        at(first, "b", [1, 2, 3], [4]),
        at(continued, "d", [1, 2, 3, 4, 6], [7]),
        at(second, "c", [1, 2, 3], [5]),
    ]


FINAL_RETRY = [at(1, "a", [1], [2]), at(2, "b", [1, 2, 3], [4]), at(3, "c", [1, 2, 3], [5])]
BOTH_CONTINUED = [*FINAL_RETRY, at(4, "d", [1, 2, 3, 4, 6], [7]), at(5, "e", [1, 2, 3, 5, 6], [8])]


@pytest.mark.parametrize("mode", WITHOUT_TERMINAL)
def test_a_retry_that_nothing_continues_is_abandoned(mode):
    trajectory = in_any_order(rollback(), mode=mode)
    assert trained_tokens(trajectory) == [2, 4, 7]
    assert dispositions(trajectory)["c"] == "abandoned_retry"


@pytest.mark.parametrize("mode", WITHOUT_TERMINAL)
def test_a_retry_of_the_last_call_masks_because_the_later_reply_need_not_be_the_scored_one(mode):
    trajectory = in_any_order(FINAL_RETRY, mode=mode)
    assert reasons(trajectory) == {"unresolved_retry"}
    assert blamed(trajectory, "unresolved_retry") == {"b", "c"}
    assert trajectory.metrics.quarantined_calls == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("terminal", "other", "tokens"), [("b", "c", [2, 4]), ("c", "b", [2, 5])])
def test_the_terminal_settles_a_retry_of_the_last_call(mode, terminal, other, tokens):
    trajectory = in_any_order(FINAL_RETRY, mode=mode, terminal_call_id=terminal)
    assert trained_tokens(trajectory) == tokens
    assert dispositions(trajectory)[other] == "abandoned_retry"


def test_identical_replies_to_the_last_prompt_are_still_two_calls():
    assert reasons(in_any_order([*FINAL_RETRY[:2], call("c", [1, 2, 3], [4])])) == {"unresolved_retry"}


@pytest.mark.parametrize("mode", WITHOUT_TERMINAL)
def test_two_continued_replies_are_quarantined_with_their_descendants(mode):
    trajectory = in_any_order(BOTH_CONTINUED, mode=mode)
    assert reasons(trajectory) == {"unresolved_retry"}
    assert [dispositions(trajectory)[call_id] for call_id in "bcde"] == ["quarantined"] * 4


@pytest.mark.parametrize("mode", MODES)
def test_the_branch_off_the_terminals_path_is_abandoned_with_its_descendants(mode):
    trajectory = in_any_order(BOTH_CONTINUED, mode=mode, terminal_call_id="d")
    assert trained_tokens(trajectory) == [2, 4, 7]
    assert dispositions(trajectory)["c"] == dispositions(trajectory)["e"] == "abandoned_retry"


def test_the_terminal_outranks_the_only_reply_that_was_continued():
    assert chains(in_any_order(rollback(), terminal_call_id="c")) == [["a", "c"]]


def test_a_reply_that_finished_after_the_whole_kept_branch_may_be_a_rollback():
    trajectory = in_any_order(rollback(first=2, continued=3, second=4))
    assert reasons(trajectory) == {"unresolved_retry"}
    assert [dispositions(trajectory)[call_id] for call_id in "bcd"] == ["quarantined"] * 3


@pytest.mark.parametrize(
    "times",
    [(2, 4, 1), (2, 4, 3), (2, 4, 4), (2, 3, 0), (0, 0, 4), (2, 0, 4)],
    ids=["before", "between", "at the same time", "untimed", "branch untimed", "end of branch untimed"],
)
def test_a_reply_not_known_to_be_later_than_the_whole_branch_is_a_retry(times):
    assert chains(in_any_order(rollback(*times))) == [["a", "b", "d"]]


def test_a_late_reply_does_not_unseat_the_terminals_path():
    assert chains(in_any_order(rollback(2, 3, 4), terminal_call_id="d")) == [["a", "b", "d"]]


def test_an_empty_reply_after_the_kept_branch_may_be_the_one_that_was_scored():
    assert reasons(in_any_order([*FINAL_RETRY[:2], at(3, "empty", [1, 2, 3], [])])) == {"unresolved_retry"}


@pytest.mark.parametrize("time", [0, 1.5], ids=["untimed", "earlier"])
def test_an_empty_reply_that_was_retried_does_no_harm(time):
    trajectory = in_any_order([*FINAL_RETRY[:2], at(time, "empty", [1, 2, 3], [])])
    assert chains(trajectory) == [["a", "b"]]
    assert trajectory.metrics.empty_generation_calls == 1


def test_a_cancelled_reply_is_no_rival_however_late():
    assert chains(in_any_order([*FINAL_RETRY, event("cancel", "c")])) == [["a", "b"]]


def test_a_side_call_with_the_same_prompt_is_no_rival():
    assert chains(in_any_order([*FINAL_RETRY[:2], at(3, "c", [1, 2, 3], [5], side_call=True)])) == [["a", "b"]]


def test_a_side_call_does_not_count_as_continuing_a_reply():
    title = at(4, "title", [1, 2, 3, 4, 9], [9], side_call=True)
    assert reasons(in_any_order([*FINAL_RETRY, title])) == {"unresolved_retry"}


def test_calls_with_the_same_prompt_are_rivals_whatever_parents_they_state():
    records = [
        call("a", [1], [2]),
        call("b", [1, 2], [3]),
        call("c", [1, 2, 3, 4], [5], parent_call_id="a"),
        call("d", [1, 2, 3, 4], [6], parent_call_id="b"),
    ]
    assert blamed(in_any_order(records, mode="forest"), "unresolved_retry") == {"c", "d"}


def test_a_doubt_inside_an_abandoned_branch_does_not_mask():
    inner = [call("d", [1, 2, 3, 4, 6], [7]), call("e", [1, 2, 3, 4, 6], [8])]
    trajectory = in_any_order([*FINAL_RETRY, *inner], terminal_call_id="c")
    assert chains(trajectory) == [["a", "c"]]
    assert [dispositions(trajectory)[call_id] for call_id in "bde"] == ["abandoned_retry"] * 3


def root_retry(dropped, kept, continued):
    return [at(dropped, "a", [1], [2]), at(kept, "b", [1], [3]), at(continued, "c", [1, 3, 4], [5])]


@pytest.mark.parametrize("times", [(1, 2, 3), (2, 1, 3), (1, 0, 3), (1, 2, 0)])
def test_a_first_call_is_abandoned_if_it_finished_before_some_call_on_the_kept_branch(times):
    trajectory = in_any_order(root_retry(*times))
    assert trained_tokens(trajectory) == [3, 5]
    assert dispositions(trajectory)["a"] == "abandoned_retry"


@pytest.mark.parametrize("times", [(0, 0, 0), (0, 2, 3), (1, 0, 0), (3, 2, 3), (4, 2, 3), (4, 2, 0)])
def test_any_other_first_call_may_be_a_rerun_and_masks(times):
    trajectory = in_any_order(root_retry(*times))
    assert "unresolved_retry" in reasons(trajectory)
    assert set(dispositions(trajectory).values()) == {"quarantined"}


def test_every_first_call_to_be_abandoned_needs_its_own_time():
    assert "unresolved_retry" in reasons(in_any_order([*root_retry(1, 2, 3), call("untimed", [1], [9])]))


@pytest.mark.parametrize(("terminal", "tokens"), [("a", [2]), ("c", [3, 5])])
def test_the_terminal_tells_a_rerun_from_a_retry_without_times(terminal, tokens):
    assert trained_tokens(in_any_order(root_retry(0, 0, 0), terminal_call_id=terminal)) == tokens
