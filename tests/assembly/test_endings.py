"""A trajectory's one ending, and the cancelled replies that an agent went on from."""

import pytest

from tests.assembly.verdicts import blamed, chains, dispositions, in_any_order, reasons
from tests.support import call, event, trained_tokens

FIRST = call("a", [1], [2], finish_reason="tool_calls", created_at=10.0)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "completed"),
        ({"finish_reason": "stop", "sampling": {"max_tokens": 2}}, "completed"),
        ({"finish_reason": "tool_calls", "sampling": {"max_tokens": 3}}, "completed"),
        ({"finish_reason": "tool_calls", "sampling": {"max_tokens": 2}}, "truncated"),
        ({"finish_reason": "length"}, "truncated"),
        ({"finish_reason": "repetition"}, "truncated"),
        ({"finish_reason": "abort"}, "aborted"),
        ({"finish_reason": "server_interrupted"}, "aborted"),
    ],
)
def test_the_last_reply_says_how_it_ended_and_the_response_agrees(fields, ending):
    trajectory = in_any_order([call("a", [1], [2], finish_reason="length"), call("b", [1, 2, 3], [4, 5], **fields)])
    assert trajectory.ending == ending
    statuses = {"completed": "completed", "truncated": "incomplete", "aborted": "cancelled"}
    assert trajectory.response["status"] == statuses[ending]


@pytest.mark.parametrize("facts", [{}, {"terminal_call_id": "b"}])
def test_a_last_call_that_was_aborted_before_its_first_token_aborts_the_rollout(facts):
    records = [call("a", [1], [2], finish_reason="stop"), call("b", [1, 2, 3], [], finish_reason="abort")]
    assert in_any_order(records, **facts).ending == "aborted"


def test_an_empty_abort_that_was_asked_again_does_not():
    records = [FIRST, call("b", [1, 2, 3], [], finish_reason="abort"), call("c", [1, 2, 3], [4], finish_reason="stop")]
    assert in_any_order(records).ending == "completed"


@pytest.mark.parametrize(
    ("cancel", "ending"),
    [
        ({"created_at": 11.0}, "aborted"),
        ({"created_at": 11.0, "finish_reason": "length"}, "truncated"),
        ({"created_at": 9.0}, "completed"),
        ({"created_at": 11.0, "side_call": True}, "completed"),
    ],
)
@pytest.mark.parametrize("facts", [{}, {"terminal_call_id": "a"}])
def test_a_later_call_that_got_no_reply_ends_the_rollout(cancel, ending, facts):
    assert in_any_order([FIRST, event("cancel", "b", **cancel)], **facts).ending == ending


def test_nothing_after_a_scored_final_answer_counts():
    records = [FIRST | {"finish_reason": "stop"}, event("cancel", "b", created_at=11.0)]
    assert in_any_order(records, terminal_call_id="a").ending == "completed"


def test_a_forest_ends_as_its_last_chain_does_and_a_masked_rollout_has_no_ending():
    records = [call("a", [1], [2], finish_reason="length", created_at=1.0), call("b", [5], [6], created_at=2.0)]
    assert [in_any_order(records, mode=mode).ending for mode in ("forest", "single")] == ["completed", None]


def cut_off(call_id, prompt, generation):
    return [call(call_id, prompt, generation, finish_reason="abort"), event("cancel", call_id)]


def test_a_cut_off_reply_that_the_agent_goes_on_from_trains():
    trajectory = in_any_order([*cut_off("a", [1], [2, 3]), *cut_off("b", [1, 2, 3], [4]), call("c", [1, 2, 3, 4], [5])])
    assert (chains(trajectory), trained_tokens(trajectory)) == ([["a", "b", "c"]], [2, 3, 4, 5])


@pytest.mark.parametrize("mode", ["single", "forest"])
@pytest.mark.parametrize("prompt", [[1, 2], [1, 2, 9]])
def test_one_that_it_keeps_a_part_of_masks(mode, prompt):
    trajectory = in_any_order([*cut_off("a", [1], [2, 3]), call("b", prompt, [5])], mode=mode)
    assert (reasons(trajectory), blamed(trajectory, "reply_kept_in_part")) == ({"reply_kept_in_part"}, {"a"})


def test_it_masks_until_the_tokens_that_its_cancel_speaks_of_have_arrived():
    trajectory = in_any_order([event("cancel", "a", finish_reason="abort"), call("b", [1, 2], [5])])
    assert blamed(trajectory, "call_missing") == {"a"}


def test_the_cancel_alone_may_say_that_a_finished_reply_was_cut_off():
    records = [call("a", [1], [2, 3], finish_reason="stop"), event("cancel", "a", finish_reason="abort")]
    assert reasons(in_any_order([*records, call("b", [1, 2], [5])])) == {"reply_kept_in_part"}


@pytest.mark.parametrize("second_try", [[2, 3], [2, 3, 4], [2, 7], [8]])
def test_one_that_it_asks_for_again_is_set_aside_however_alike_the_replies(second_try):
    records = [*cut_off("a", [1], [2, 3]), call("b", [1], second_try), call("c", [1, *second_try, 9], [5])]
    trajectory = in_any_order(records)
    assert (chains(trajectory), dispositions(trajectory)["a"]) == ([["b", "c"]], "cancelled")
    assert trajectory.metrics.delivered_fraction < 1


@pytest.mark.parametrize(
    ("last", "cancel", "ending"),
    [("stop", "length", "truncated"), ("tool_calls", None, "aborted"), ("stop", None, "completed")],
)
def test_without_times_a_cancel_counts_where_it_must_have_come_last(last, cancel, ending):
    records = [call("a", [1], [2], finish_reason=last), event("cancel", "b", finish_reason=cancel)]
    assert in_any_order(records).ending == ending


@pytest.mark.parametrize("exclude", [{"models": ["titler"]}, {"call_ids": ["b"]}])
def test_a_side_call_that_fails_does_not_end_the_rollout(exclude):
    records = [FIRST, event("cancel", "b", created_at=11.0, model="titler")]
    assert in_any_order(records, exclude=exclude).ending == "completed"
