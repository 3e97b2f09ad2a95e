"""What a call carries beside its tokens is delivered at its tokens' positions, and only where they train."""

import math

import pytest

from tests.assembly.verdicts import MODES, blamed, chains, in_any_order, plain, reasons
from tests.support import call

CARRIED = {
    "top_logprobs": {"ids": [2], "logprobs": [-0.5], "counts": [1]},
    "sampling_mask": {"ids": [2], "counts": [1]},
    "weight_versions": [{"version": 7, "start": 0, "end": 1}],
}


def heads(ids, logprobs, counts):
    return {"ids": ids, "logprobs": logprobs, "counts": counts}


def test_heads_have_a_count_at_every_position_and_zero_where_none_was_captured():
    records = [
        call("a", [1], [2, 3], top_logprobs=heads([2, 9, 3], [-0.5, -1.0, -0.25], [2, 1])),
        call("b", [1, 2, 3, 4], [5]),
        call("c", [1, 2, 3, 4, 5, 6], [7], top_logprobs=heads([7], [-2.0], [1])),
    ]
    [sample] = in_any_order(records).samples
    assert plain(sample.top_logprobs) == heads([2, 9, 3, 7], [-0.5, -1.0, -0.25, -2.0], [0, 2, 1, 0, 0, 0, 1])


def test_a_row_may_be_empty_hold_sentinels_lack_the_sampled_token_or_repeat_another_rows_id():
    sent = heads([8, 9, 9], [-9999.0, -math.inf, -0.5], [2, 0, 1])
    [sample] = in_any_order([call("a", [1], [2, 3, 4], top_logprobs=sent)]).samples
    assert plain(sample.top_logprobs) == sent | {"counts": [0, 2, 0, 1]}


def test_sampling_masks_are_laid_out_as_heads_are():
    records = [call("a", [1], [2]), call("b", [1, 2, 3], [4, 5], sampling_mask={"ids": [4, 8, 5], "counts": [2, 1]})]
    [sample] = in_any_order(records).samples
    assert sample.sampling_mask.ids.tolist() == [4, 8, 5]
    assert sample.sampling_mask.counts.tolist() == [0, 0, 0, 2, 1]


def test_a_carrier_that_no_call_had_is_null():
    [sample] = in_any_order([call("a", [1], [2])]).samples
    assert sample.top_logprobs is None
    assert sample.sampling_mask is None


def test_a_carrier_of_empty_rows_is_not_null():
    [sample] = in_any_order([call("a", [1], [2], top_logprobs=heads([], [], [0]))]).samples
    assert plain(sample.top_logprobs) == heads([], [], [0, 0])


def test_an_empty_generation_may_have_an_empty_carrier():
    assert chains(in_any_order([call("a", [1], [2]), call("b", [1, 2], [], top_logprobs=heads([], [], []))])) == [["a"]]


@pytest.mark.parametrize("mode", ["forest", "per_request"])
def test_a_call_that_is_context_brings_no_heads(mode):
    records = [
        call("a", [1], [2], top_logprobs=heads([2], [-0.5], [1])),
        call("b", [1, 2, 3], [4]),
        call("c", [1, 2, 5], [6], top_logprobs=heads([6], [-0.25], [1])),
    ]
    assert plain(in_any_order(records, mode=mode).samples[-1].top_logprobs) == heads([6], [-0.25], [0, 0, 0, 1])


def test_weight_versions_move_to_the_samples_positions():
    spans = [{"version": 7, "start": 0, "end": 1}, {"version": 8, "start": 1, "end": 2}]
    [sample] = in_any_order([call("a", [1, 2], [3, 4], weight_versions=spans)]).samples
    assert plain(sample.weight_versions) == [{"version": 7, "start": 2, "end": 3}, {"version": 8, "start": 3, "end": 4}]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("field", CARRIED)
def test_a_required_field_that_one_trained_call_lacks_masks(mode, field):
    records = [call("a", [1], [2], **CARRIED), call("b", [1, 2, 3], [4])]
    trajectory = in_any_order(records, mode=mode, terminal_call_id="b", require=[field])
    assert reasons(trajectory) == {"missing_required"}
    assert blamed(trajectory, "missing_required") == {"b"}


def test_calls_that_do_not_train_need_no_required_field():
    records = [call("a", [1], [2], **CARRIED), call("retry", [1], [3]), call("title", [50], [51], side_call=True)]
    assert chains(in_any_order(records, terminal_call_id="a", require=list(CARRIED))) == [["a"]]
