"""What a call carries beside its tokens is delivered at its tokens' positions, and only where they train."""

import math

import pytest

from tests.assembly.verdicts import MODES, blamed, chains, in_any_order, plain, reasons
from tests.support import call

CARRIED = {
    "generation_log_probs": [-0.5],
    "top_logprobs": {"ids": [2], "logprobs": [-0.5], "counts": [1]},
    "sampling_mask": {"ids": [2], "counts": [1]},
    "weight_versions": [{"version": 7, "start": 0, "end": 1}],
}
REQUIRABLE = list(CARRIED)[1:]


def headed(call_id, prompt, generation, logprobs, *head):
    return call(call_id, prompt, generation, generation_log_probs=logprobs, top_logprobs=heads(*head))


def heads(ids, logprobs, counts):
    return {"ids": ids, "logprobs": logprobs, "counts": counts}


def test_heads_have_a_count_at_every_position_and_zero_where_none_was_captured():
    records = [
        headed("a", [1], [2, 3], [-0.5, -0.25], [2, 9, 3], [-0.5, -1.0, -0.25], [2, 1]),
        call("b", [1, 2, 3, 4], [5]),
        headed("c", [1, 2, 3, 4, 5, 6], [7], [-2.0], [7], [-2.0], [1]),
    ]
    [sample] = in_any_order(records).samples
    assert plain(sample.top_logprobs) == heads([2, 9, 3, 7], [-0.5, -1.0, -0.25, -2.0], [0, 2, 1, 0, 0, 0, 1])


def test_a_row_may_be_empty_hold_sentinels_lack_the_sampled_token_or_repeat_another_rows_id():
    sent = heads([8, 9, 9], [-9999.0, -math.inf, -0.5], [2, 0, 1])
    [sample] = in_any_order([call("a", [1], [2, 3, 4], top_logprobs=sent, generation_log_probs=[-1.0] * 3)]).samples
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
        headed("a", [1], [2], [-0.5], [2], [-0.5], [1]),
        call("b", [1, 2, 3], [4]),
        headed("c", [1, 2, 5], [6], [-0.25], [6], [-0.25], [1]),
    ]
    assert plain(in_any_order(records, mode=mode).samples[-1].top_logprobs) == heads([6], [-0.25], [0, 0, 0, 1])


def test_weight_versions_move_to_the_samples_positions():
    spans = [{"version": 7, "start": 0, "end": 1}, {"version": 8, "start": 1, "end": 2}]
    [sample] = in_any_order([call("a", [1, 2], [3, 4], weight_versions=spans)]).samples
    assert plain(sample.weight_versions) == [{"version": 7, "start": 2, "end": 3}, {"version": 8, "start": 3, "end": 4}]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("field", REQUIRABLE)
def test_a_required_field_that_one_trained_call_lacks_masks(mode, field):
    records = [call("a", [1], [2], **CARRIED), call("b", [1, 2, 3], [4])]
    trajectory = in_any_order(records, mode=mode, terminal_call_id="b", require=[field])
    assert reasons(trajectory) == {"missing_required"}
    assert blamed(trajectory, "missing_required") == {"b"}


def test_calls_that_do_not_train_need_no_required_field():
    records = [call("a", [1], [2], **CARRIED), call("retry", [1], [3]), call("title", [50], [51], side_call=True)]
    assert chains(in_any_order(records, terminal_call_id="a", require=REQUIRABLE)) == [["a"]]


def test_weight_versions_that_leave_a_token_out_do_not_meet_a_requirement():
    records = [call("a", [1], [2, 3], weight_versions=[{"version": 7, "start": 0, "end": 1}])]
    assert reasons(in_any_order(records, require=["weight_versions"])) == {"missing_required"}


@pytest.mark.parametrize(
    ("logprobs", "head", "fault"),
    [
        ([-1.0, -1.0], ([9, 3], [12.0, -1.0], [1, 1]), "holds 12.0 at index 0"),
        ([-1.0, -1.0], ([2, 3], [-1.0, -0.4], [1, 1]), "gives generated token 1 a logprob of -0.4"),
        ([-1.0, -1.0], ([3], [-9999.0], [0, 1]), "gives generated token 1 a logprob of -9999"),
        ([-1.0, -0.5], ([2, 3, 9], [-1.0, -0.5, -0.5], [1, 2]), "token 1 probabilities that sum to 1.21"),
        ([-1.0, -0.5], ([9], [-0.5], [0, 1]), "token 1 probabilities that sum to 1.21"),
        ([-1.0, 0.0], ([2], [-1.0], [1, 0]), "token 1 has a logprob of 0 and, unlike others, no head"),
    ],
)
def test_a_head_that_cannot_be_true_is_refused_and_masks(logprobs, head, fault):
    [why] = in_any_order([call("ok", [0], [1]), headed("a", [0, 1], [2, 3], logprobs, *head)]).mask_reasons
    assert (why.code, why.call_ids) == ("call_refused", ["a"])
    assert fault in why.detail


def test_a_head_may_differ_from_its_token_by_the_rounding_of_bfloat16():
    assert chains(in_any_order([headed("a", [1], [2], [-8.03], [9, 2], [-0.0001, -8.0], [2])])) == [["a"]]


def test_a_sampling_set_without_its_token_is_refused_and_masks():
    records = [call("ok", [0], [1]), call("a", [0, 1], [2, 3, 4], sampling_mask={"ids": [2, 9], "counts": [1, 0, 1]})]
    [why] = in_any_order(records).mask_reasons
    assert "sampling_mask lacks generated token 2" in why.detail


@pytest.mark.parametrize("filler", [0, 255])
def test_a_row_of_routes_that_is_all_one_value_is_a_gap(filler):
    dense, real, empty = [0, 0], [3, 7], [[filler] * 2] * 2
    assert (
        in_any_order([call("a", [1, 2], [3], routed_experts=[empty, [dense, real]])]).samples[0].routed_experts is None
    )
    rows = [[dense, real], [real, dense]]
    assert in_any_order([call("a", [1, 2], [3], routed_experts=rows)]).samples[0].routed_experts.tolist() == rows


@pytest.mark.parametrize("mode", MODES)
def test_a_call_with_forced_tokens_masks_only_if_it_would_train(mode):
    forced = {"sampling": {"forced_by": ["logit_bias"]}}
    records = [
        call("a", [1], [2]),
        call("b", [1, 2, 3], [4], **forced),
        call("t", [50], [51], side_call=True, **forced),
    ]
    [why] = in_any_order(records, mode=mode, terminal_call_id="b").mask_reasons
    assert (why.code, why.call_ids, why.detail[-25:]) == ("forced_tokens", ["b"], "sample without logit_bias")
    assert chains(in_any_order(records, mode=mode, terminal_call_id="a")) == [["a"]]
