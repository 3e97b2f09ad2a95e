"""A record that breaks a rule is refused, never coerced: the rollout is masked and the reason names the field."""

import math

import numpy as np
import pytest

from rollstitch import RollstitchError, assemble
from tests.assembly.verdicts import blamed, chains, reasons
from tests.support import call

VALID = call("a", [1], [2, 3], generation_log_probs=[-0.5, -0.25])
HEADS = {"ids": [2, 3], "logprobs": [-0.5, -0.25], "counts": [1, 1]}

BAD_IDS = [
    [2, -1],
    [2, 2**31],
    [2, 2**32 + 3],
    [2, 2**70],
    [2, True],
    [False, True],
    [2, 1.5],
    [2, "3"],
    [2, None],
    [[2, 3]],
    [[2], [3]],
    [[2], 3],
    "23",
    2,
    None,
    np.array([True, False]),
    np.array([2.5, 3.0]),
    np.array([[2, 3]]),
    np.array([2, 2**32 + 3]),
    np.array([2, 2**31], np.uint32),
]
BAD_ROWS = [
    {"counts": [1.5, 0.5]},
    {"counts": [3, -1]},
    {"counts": [True, True]},
    {"counts": [2]},
    {"counts": [1, 1, 0]},
    {"counts": [1, 0]},
    {"counts": [2, 1]},
    {"counts": [[1, 1]]},
    {"counts": [2**32 + 1, 1]},
    {"ids": [2, 2], "counts": [2, 0]},
    {"ids": [[2, 3]]},
    {"ids": [2, True]},
    {"ids": [2, -3]},
    {"ids": [2]},
    {"typo": [1]},
]
BAD_HEAD_LOGPROBS = [[-0.5], [-0.5, math.nan], [[-0.5, -0.25]], np.zeros((1, 2), np.float32), [-0.5, None], None]
BAD_LOGPROBS = [math.nan, math.inf, -math.inf, 0.002, -9999, -1e30, False, "-0.5", None, [-0.5]]

INVALID = [
    *(("prompt_token_ids", ids) for ids in [*BAD_IDS, []]),
    *(("generation_token_ids", ids) for ids in BAD_IDS),
    *(("generation_log_probs", [-0.5, value]) for value in BAD_LOGPROBS),
    *(("generation_log_probs", values) for values in ([], [-0.5], [-0.5] * 3, [[-0.5, -0.5]], None)),
    *(("top_logprobs", HEADS | change) for change in BAD_ROWS),
    *(("top_logprobs", HEADS | {"logprobs": values}) for values in BAD_HEAD_LOGPROBS),
    *(("sampling_mask", {"ids": [2, 3], "counts": [1, 1]} | change) for change in BAD_ROWS),
    ("weight_versions", [{"version": 1, "start": 0, "end": 3}]),
    ("weight_versions", [{"version": 1, "start": 2, "end": 1}]),
    ("weight_versions", [{"version": 1, "start": -1, "end": 1}]),
    ("token_item_index", 5),
    ("token_item_index", -1),
    ("prompt_base", {"model_call_id": "b", "length": -1}),
    ("prompt_base", {"length": 1}),
    ("prompt_is_delta", True),
    ("schema_version", 2),
    ("logprobs_mode", "cooked"),
    ("created_at", math.nan),
    ("side_call", "no"),
    ("generation_logprobs", [-0.5, -0.25]),
]


def assert_refused_for(field, record):
    trajectory = assemble([record])
    assert trajectory.samples == []
    assert blamed(trajectory, "call_refused") == {"a"}
    assert any(field in reason.detail for reason in trajectory.mask_reasons if reason.code == "call_refused")


@pytest.mark.parametrize(("field", "value"), INVALID, ids=str)
def test_an_invalid_field_is_refused_by_name(field, value):
    assert_refused_for(field, VALID | {field: value})


@pytest.mark.parametrize("field", ["prompt_token_ids", "generation_token_ids", "generation_log_probs"])
def test_a_required_field_that_is_absent_is_refused_by_name(field):
    assert_refused_for(field, {name: value for name, value in VALID.items() if name != field})


@pytest.mark.parametrize("logprob", [0, 0.0, 1e-3, -1, -9998.5, -0.1, -1e-60])
def test_a_logprob_within_bounds_is_delivered_as_float32(logprob):
    [sample] = assemble([VALID | {"generation_log_probs": [-0.5, logprob]}]).samples
    assert sample.logprobs.tolist() == [0, -0.5, np.float32(logprob)]


def test_the_smallest_and_largest_token_ids_survive():
    [sample] = assemble([call("a", [0, 2**31 - 1], [2**31 - 1, 0])]).samples
    assert sample.token_ids.tolist() == [0, 2**31 - 1, 2**31 - 1, 0]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", ">i4", "int64", "uint64"])
def test_integer_arrays_of_any_width_and_stride_are_read_by_value(dtype):
    record = VALID | {"prompt_token_ids": np.array([5, 0, 6, 0], dtype)[::2]}
    assert assemble([record]).samples[0].token_ids.tolist() == [5, 6, 2, 3]


@pytest.mark.parametrize("call_id", ["0", "A.b_c:d-9", "x" * 200])
def test_a_call_id_of_letters_digits_and_the_four_marks_is_accepted(call_id):
    assert chains(assemble([VALID | {"model_call_id": call_id}])) == [[call_id]]


@pytest.mark.parametrize("call_id", ["", "-a", "a b", "a/b", "a\n", "é", "x" * 201], ids=repr)
def test_a_record_with_any_other_call_id_is_not_dropped_in_silence(call_id):
    assert "call_refused" in reasons(assemble([VALID, call("b", [1, 2, 3], [4]) | {"model_call_id": call_id}]))


@pytest.mark.parametrize("call_id", [7, None])
def test_a_record_whose_call_id_cannot_be_read_masks_its_rollout(call_id):
    [why] = assemble([VALID, VALID | {"model_call_id": call_id}]).mask_reasons
    assert (why.code, why.call_ids) == ("call_refused", [])


def test_a_record_whose_rollout_id_cannot_be_read_is_an_error():
    with pytest.raises(RollstitchError, match="record 1: rollout_id"):
        assemble([VALID, VALID | {"rollout_id": 7}])
