"""`prompt_base` only compresses a prompt: the trajectory is that of the full prompts, or the rollout is masked."""

import pytest

from rollstitch import assemble
from tests.assembly.verdicts import answer, arrival_orders, blamed, chains, in_any_order, parents, reasons
from tests.support import call, event, trained_tokens

FIRST, SECOND = call("a", [1], [2]), call("b", [1, 2, 3], [4])


def delta(call_id, base, length, tail, generation, **base_fields):
    return call(call_id, tail, generation, prompt_base={"model_call_id": base, "length": length, **base_fields})


def gym_entry(record, **fields):
    """The record with every default of a NeMo Gym `TokenEntry`."""
    defaults = {
        "schema_version": 1,
        "model": "",
        "routed_experts": None,
        "output_items": [],
        "token_item_index": None,
        "response_id": None,
        "created_at": 0.0,
        "parent_call_id": None,
        "cum_len": None,
        "digest": None,
        "parent_resolution": None,
        "continuation_fingerprint": "",
        "continuation_context_len": 0,
        "continuation_context_digest": "",
        "parent_resolution_reason": "",
        "fingerprint_version": None,
        "prompt_is_delta": False,
        "prefix_requested": False,
        "prefix_supplied": False,
    }
    return defaults | record | fields


def gym_delta(call_id, parent, tail, generation):
    record = call(call_id, tail, generation)
    return gym_entry(record, parent_call_id=parent, parent_resolution="resolved", prompt_is_delta=True)


def test_deltas_on_deltas_assemble_as_the_full_prompts_do():
    deltas = [FIRST, delta("b", "a", 2, [3], [4]), delta("c", "b", 4, [5], [6])]
    trajectory = in_any_order(deltas)
    assert trained_tokens(trajectory) == [2, 4, 6]
    assert answer(trajectory) == answer(assemble([FIRST, SECOND, call("c", [1, 2, 3, 4, 5], [6])]))


def test_the_tail_may_be_empty():
    assert in_any_order([FIRST, delta("b", "a", 2, [], [3])]).samples[0].token_ids.tolist() == [1, 2, 3]


def test_a_base_says_nothing_about_lineage():
    trajectory = in_any_order([delta("a", "b", 1, [], [2]), SECOND])
    assert parents(trajectory) == {"a": None, "b": "a"}
    assert trained_tokens(trajectory) == [2, 4]


def test_a_base_does_not_pick_between_twins():
    records = [FIRST, call("twin", [1], [2]), delta("b", "a", 2, [3], [4])]
    assert "ambiguous_parent" in reasons(in_any_order(records))


@pytest.mark.parametrize(
    "base",
    [[call("x", [1], [9], side_call=True)], [call("x", [1], [9]), event("cancel", "x")], [call("x", [1], [])]],
    ids=["side call", "cancelled", "empty"],
)
def test_a_call_that_is_set_aside_can_still_be_a_base(base):
    assert in_any_order([*base, delta("a", "x", 1, [], [2])]).samples[0].token_ids.tolist() == [1, 2]


@pytest.mark.parametrize(
    "records",
    [
        [delta("b", "absent", 2, [3], [4])],
        [delta("b", "c", 1, [3], [4]), delta("c", "b", 1, [5], [6])],
        [delta("b", "a", 3, [3], [4])],
        [delta("b", "a", 3, [3], [4]), call("c", [1, 2, 3], [5])],
        [delta("b", "a", 2, [3], [4], digest="0" * 32)],
        [delta("c", "absent", 2, [3], [4]), delta("b", "c", 1, [5], [6])],
    ],
    ids=["absent", "cyclic", "too short", "too short, though extended", "wrong digest", "on a broken base"],
)
def test_a_base_that_cannot_give_the_prompt_masks(records):
    assert reasons(in_any_order([FIRST, *records], mode="terminal", terminal_call_id="a")) == {"call_missing"}


def test_a_call_that_is_its_own_base_masks():
    assert in_any_order([FIRST, delta("b", "b", 1, [3], [4])]).mask_sample


def test_an_empty_full_prompt_masks_even_as_a_delta():
    assert in_any_order([FIRST, delta("b", "a", 0, [], [4])], mode="forest").mask_sample


def test_the_same_prompt_in_full_and_on_any_base_is_one_call():
    trajectory = in_any_order([FIRST, SECOND, delta("b", "a", 2, [3], [4]), delta("b", "a", 1, [2, 3], [4])])
    assert chains(trajectory) == [["a", "b"]]
    assert trajectory.metrics.n_calls == 2


@pytest.mark.parametrize("other", [SECOND, delta("b", "a", 2, [3], [4])], ids=["full", "delta"])
def test_a_conflict_is_found_even_if_the_base_arrives_last(other):
    for order in arrival_orders([FIRST, other, delta("b", "a", 1, [9, 3], [4])]):
        assert blamed(assemble(order), "conflicting_capture") == {"b"}


def test_gym_entries_are_valid_records_and_their_deltas_follow_their_parents():
    records = [gym_entry(FIRST, parent_resolution="root"), gym_delta("b", "a", [3], [4]), gym_delta("c", "b", [5], [6])]
    assert in_any_order(records).samples[0].token_ids.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_gym_delta_states_its_parent():
    records = [FIRST, SECOND, call("twin", [1, 2, 3], [4]), gym_delta("c", "twin", [5], [6])]
    assert chains(in_any_order(records)) == [["a", "twin", "c"]]


def test_a_gym_delta_without_its_parent_masks():
    assert "call_missing" in reasons(in_any_order([FIRST, gym_delta("c", "b", [5], [6])]))
