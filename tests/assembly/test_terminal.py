"""The terminal names the reply that was scored: nothing after it trains, and a doubt about it masks."""

import pytest

from tests.assembly.verdicts import MODES, chains, dispositions, in_any_order, reasons
from tests.support import call, event, trained_tokens

FIRST = call("a", [1], [2], response_id="resp_a")
SECOND = call("b", [1, 2, 3], [4], response_id="resp_b")
THIRD = call("c", [1, 2, 3, 4, 5], [6], response_id="resp_c")

pytestmark = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("terminal", [{"terminal_call_id": "b"}, {"terminal_response_id": "resp_b"}])
def test_the_terminals_descendants_are_never_selected(mode, terminal):
    trajectory = in_any_order([FIRST, SECOND, THIRD], mode=mode, **terminal)
    assert trajectory.samples[-1].token_ids.tolist() == [1, 2, 3, 4]
    assert dispositions(trajectory) == {"a": "trained", "b": "trained", "c": "not_selected"}


def test_a_fork_after_the_terminal_makes_no_second_chain(mode):
    trajectory = in_any_order([FIRST, SECOND, call("c", [1, 2, 9], [6])], mode=mode, terminal_call_id="a")
    assert chains(trajectory) == [["a"]]
    assert trajectory.metrics.chains == 1


def test_an_empty_terminal_stands_for_its_parent(mode):
    trajectory = in_any_order([FIRST, SECOND, call("end", [1, 2, 3, 4, 5], [])], mode=mode, terminal_call_id="end")
    assert trained_tokens(trajectory) == [2, 4]
    assert dispositions(trajectory)["end"] == "empty"


def test_a_reply_that_the_empty_terminal_replaced_does_not_train(mode):
    trajectory = in_any_order([FIRST, SECOND, call("end", [1, 2, 3], [])], mode=mode, terminal_call_id="end")
    assert chains(trajectory) == [["a"]]


def test_an_empty_terminal_follows_its_stated_parent(mode):
    records = [FIRST, SECOND, call("twin", [1, 2, 3], [4]), call("end", [1, 2, 3, 4, 5], [], parent_call_id="twin")]
    trajectory = in_any_order(records, mode=mode, terminal_call_id="end")
    assert dispositions(trajectory) == {"a": "trained", "b": "abandoned_retry", "twin": "trained", "end": "empty"}


def test_an_empty_terminal_with_an_ambiguous_parent_masks(mode):
    records = [FIRST, SECOND, call("twin", [1, 2, 3], [4]), call("end", [1, 2, 3, 4, 5], [])]
    assert in_any_order(records, mode=mode, terminal_call_id="end").mask_sample


def test_an_empty_terminal_without_a_parent_masks(mode):
    assert in_any_order([FIRST, call("end", [1], [])], mode=mode, terminal_call_id="end").mask_sample


@pytest.mark.parametrize("terminal", [{"terminal_call_id": "absent"}, {"terminal_response_id": "resp_absent"}])
def test_an_absent_terminal_masks(mode, terminal):
    assert "terminal_not_found" in reasons(in_any_order([FIRST, SECOND], mode=mode, **terminal))


@pytest.mark.parametrize(
    "terminal",
    [[SECOND, event("cancel", "b")], [SECOND | {"side_call": True}], [call("b", [1, 2, 3], [], side_call=True)]],
    ids=["cancelled", "side call", "empty side call"],
)
def test_a_terminal_that_is_set_aside_masks(mode, terminal):
    assert reasons(in_any_order([FIRST, *terminal], mode=mode, terminal_call_id="b")) == {"terminal_not_found"}


def test_a_response_id_that_several_calls_share_names_no_terminal(mode):
    records = [FIRST, SECOND, THIRD | {"response_id": "resp_b"}]
    assert reasons(in_any_order(records, mode=mode, terminal_response_id="resp_b")) == {"terminal_not_found"}


def test_a_terminal_below_a_quarantined_call_masks(mode):
    records = [FIRST, call("twin", [1], [2]), SECOND, THIRD]
    assert "ambiguous_parent" in reasons(in_any_order(records, mode=mode, terminal_call_id="c"))
