"""The rows that produced a call's tokens are its own; the others come from a call that computed the same prefix."""

import numpy as np
import pytest

from tests.assembly.routing import image, marks, routed
from tests.assembly.verdicts import MODES, blamed, in_any_order, reasons
from tests.support import call, event

A = routed("a", [1, 2], [3, 4], 10)
B_PROMPT = [1, 2, 3, 4, 5]


def stitched(records, **facts_and_view):
    return [marks(sample) for sample in in_any_order(records, **facts_and_view).samples]


def with_gap(record, *rows):
    experts = np.array(record["routed_experts"])
    experts[list(rows), 0, 1] = -1
    return record | {"routed_experts": experts}


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("mode", MODES)
def test_decode_routes_stay_when_a_later_prefill_disagrees(mode, start):
    records = [A, routed("b", B_PROMPT, [6], 20, start)]
    assert stitched(records, mode=mode, terminal_call_id="b")[-1] == [10, 10, 10, 20, 20]


@pytest.mark.parametrize(("expert", "dtype"), [(255, np.uint8), (511, np.uint16), (70_000, np.int32)])
def test_routes_come_in_the_narrowest_type_that_holds_them(expert, dtype):
    [sample] = in_any_order([A, routed("b", B_PROMPT, [6], expert, 3)]).samples
    assert (sample.routed_experts.dtype, marks(sample)) == (dtype, [10, 10, 10, expert, expert])


@pytest.mark.parametrize("filler", [0, -1, 999])
def test_a_filler_row_is_ignored(filler):
    padded = A | {"routed_experts": [*A["routed_experts"], [[filler, filler]]]}
    [sample] = in_any_order([padded, routed("b", B_PROMPT, [6], 20, 3)]).samples
    assert (sample.routed_experts.dtype, marks(sample)) == (np.uint8, [10, 10, 10, 20, 20])


def test_a_gap_in_a_prompt_is_filled_by_another_call():
    assert stitched([with_gap(A, 0), routed("b", B_PROMPT, [6], 511)]) == [[511, 10, 10, 511, 511]]


@pytest.mark.parametrize(
    "records",
    [
        [A, routed("b", B_PROMPT, [6], 20, 4)],
        [with_gap(A, 0), routed("b", B_PROMPT, [6], 20, 3)],
        [with_gap(A, 2), routed("b", B_PROMPT, [6], 20)],
        [call("a", [1, 2], [3, 4]), routed("b", B_PROMPT, [6], 20)],
        [A, call("b", B_PROMPT, [6], routed_experts=[[[1, 2, 3]]] * 5)],
    ],
    ids=["rows left out", "-1 in a prompt", "-1 in a generation", "a call without", "another shape"],
)
def test_a_gap_gives_no_routes_and_masks_only_if_they_are_required(records):
    assert stitched(records) == [None]
    required = in_any_order(records, require=["routed_experts"])
    assert reasons(required) == {"missing_required"}
    assert blamed(required, "missing_required") <= {"a", "b"}
    assert required.metrics.generated_tokens_delivered == 0


@pytest.mark.parametrize(
    "lender",
    [
        [routed("x", [1, 2, 3], [9], 30)],
        [routed("x", [1, 2, 3], [9], 30), event("cancel", "x")],
        [routed("x", [1, 2, 8], [9], 30, side_call=True)],
        [routed("x", [1], [2, 9], 30)],
    ],
    ids=["abandoned", "cancelled", "side call", "drifted"],
)
def test_rows_are_borrowed_from_a_call_that_does_not_train(lender):
    records = [*lender, routed("a", [1, 2, 3], [4], 10, 2)]
    assert stitched(records, mode="terminal", terminal_call_id="a") == [[30, 30, 10]]


@pytest.mark.parametrize(
    "lender",
    [
        routed("x", [1, 2, 3], [9], 30, model="other"),
        routed("x", [1, 2, 3], [9], 30, media=[image(1, "B")]),
        routed("x", [1, 7, 3], [9], 30),
    ],
    ids=["model", "media", "tokens"],
)
def test_rows_are_not_borrowed_across(lender):
    assert stitched([lender, routed("a", [1, 2, 3], [4], 10, 2)], mode="terminal", terminal_call_id="a") == [None]


def test_rows_before_a_changed_image_are_borrowed():
    records = [
        routed(name, [1, 99, 3], [4], mark, mark // 30, media=[image(1, name)]) for name, mark in [("a", 10), ("b", 30)]
    ]
    assert stitched(records, mode="forest") == [[10, 10, 10], [10, 30, 30]]


@pytest.mark.parametrize(("start", "expected"), [(0, [20] * 5), (3, None)])
def test_a_parent_that_is_only_context_lends_nothing_to_another_model(start, expected):
    records = [A, routed("b", B_PROMPT, [6], 20, start, model="other")]
    assert stitched(records, mode="per_request") == [[10, 10, 10], expected]
