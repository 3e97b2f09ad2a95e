"""A rollout whose records are incomplete or contradict each other is masked in every mode, terminal or not."""

import numpy as np
import pytest

from rollstitch import assemble
from tests.assembly.verdicts import MODES, blamed, chains, dispositions, in_any_order, reasons
from tests.support import call, event, trained_tokens

FIRST, SECOND = call("a", [1], [2]), call("b", [1, 2, 3], [4])
INVALID = call("x", [7], [8], generation_log_probs=[])

FAULTS = {
    "lost": ([event("lost", "x", reason="no token ids")], "call_lost"),
    "lost, then captured": ([event("lost", "b")], "call_lost"),
    "begun and never finished": ([event("begin", "x")], "call_missing"),
    "absent stated parent": ([call("x", [7], [8], parent_call_id="absent")], "call_missing"),
    "absent base": ([call("x", [7], [8], prompt_base={"model_call_id": "absent", "length": 1})], "call_missing"),
    "conflict": ([call("x", [7], [8]), call("x", [7], [9])], "conflicting_capture"),
    "invalid": ([INVALID], "call_refused"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_masks_even_beside_the_terminals_path(mode, fault):
    records, code = FAULTS[fault]
    trajectory = in_any_order([FIRST, SECOND, *records], mode=mode, terminal_call_id="b")
    assert code in reasons(trajectory)
    assert all(reason.detail for reason in trajectory.mask_reasons)


def test_every_reason_that_applies_is_given_with_its_calls():
    records = [FIRST, call("title", [50], [51]), event("lost", "l"), event("begin", "m"), INVALID]
    trajectory = in_any_order(records)
    assert reasons(trajectory) == {"multiple_roots", "call_lost", "call_missing", "call_refused"}
    assert [blamed(trajectory, code) for code in ("call_lost", "call_refused")] == [{"l"}, {"x"}]
    assert "m" in blamed(trajectory, "call_missing")


@pytest.mark.parametrize("mode", MODES)
def test_no_records_mask_as_no_calls(mode):
    assert "no_calls" in reasons(assemble([], mode=mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "records",
    [[call("a", [1], [])], [FIRST | {"side_call": True}], [FIRST, event("cancel", "a")]],
    ids=["empty", "side call", "cancelled"],
)
def test_a_rollout_whose_calls_are_all_set_aside_has_no_trainable_generation(mode, records):
    assert "no_trainable_generation" in reasons(in_any_order(records, mode=mode))


def test_a_begun_call_is_settled_by_its_capture_or_by_a_cancel():
    trajectory = in_any_order([event("begin", "a"), FIRST, event("begin", "x"), event("cancel", "x")])
    assert chains(trajectory) == [["a"]]
    assert dispositions(trajectory)["x"] == "cancelled"


@pytest.mark.parametrize("call_id", [{}, {"model_call_id": ""}], ids=["absent", "empty"])
def test_a_lost_call_needs_no_id(call_id):
    lost = {"kind": "lost", "rollout_id": FIRST["rollout_id"], **call_id}
    assert reasons(in_any_order([FIRST, lost])) == {"call_lost"}


@pytest.mark.parametrize(("expected_calls", "expected"), [(2, {"call_missing"}), (3, set()), (4, {"call_missing"})])
def test_expected_calls_counts_distinct_captured_ids_with_side_and_empty_calls(expected_calls, expected):
    records = [FIRST, FIRST, call("title", [50], [51], side_call=True), call("empty", [1, 2, 3], [])]
    assert reasons(in_any_order([*records, event("cancel", "x")], expected_calls=expected_calls)) == expected


def test_a_resend_changes_nothing():
    trajectory = in_any_order([FIRST, SECOND, FIRST, SECOND])
    assert trained_tokens(trajectory) == [2, 4]
    assert trajectory.metrics.n_calls == 2


def test_a_resend_in_another_encoding_is_a_duplicate():
    lists = call("a", [1], [2], generation_log_probs=[-0.5], metadata={"x": 1, "y": 2})
    arrays = lists | {
        "prompt_token_ids": np.array([1], np.int64),
        "generation_token_ids": np.array([2], np.uint16),
        "generation_log_probs": np.array([-0.5], np.float32),
        "metadata": {"y": 2, "x": 1},
    }
    assert chains(in_any_order([lists, arrays])) == [["a"]]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_token_ids": [9]},
        {"generation_token_ids": [9, 3]},
        {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.5]},
        {"generation_log_probs": [-0.5, -0.5 - 1e-12]},
        {"top_logprobs": {"ids": [], "logprobs": [], "counts": [0, 0]}},
        {"side_call": True},
        {"response_id": "resp_other"},
        {"output_items": [{"role": "assistant", "content": "other"}]},
    ],
    ids="+".join,
)
def test_the_same_call_id_with_other_content_masks(change):
    original = call("a", [1], [2, 3], generation_log_probs=[-0.5, -0.5])
    for order in ([original, original | change], [original | change, original]):
        assert blamed(assemble(order), "conflicting_capture") == {"a"}


def test_a_valid_record_after_an_invalid_one_clears_the_refusal():
    assert chains(assemble([FIRST | {"generation_log_probs": []}, FIRST])) == [["a"]]


def test_an_invalid_record_and_its_valid_resend_give_one_answer_in_any_order():
    assert chains(in_any_order([FIRST, FIRST | {"generation_log_probs": []}])) == [["a"]]


def test_a_record_of_another_attempt_never_trains():
    for order in ([FIRST, SECOND | {"attempt": 1}], [SECOND | {"attempt": 1}, FIRST]):
        assert 4 not in trained_tokens(assemble(order, attempt=0))
