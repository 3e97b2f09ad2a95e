"""No layout gives a trainer logprobs that it would not get again from the same weights."""

from functools import partial

import numpy as np
import pytest

from rollstitch import Invalid, training
from rollstitch.training import (
    packed_batches,
    padded_batch,
    to_nemo_rl,
    to_prime_rl,
    to_tinker,
    to_trl,
)
from tests.training.rollouts import chat, masked

to_slime = partial(training.to_slime, baseline="critic")
to_verl = partial(training.to_verl, baseline="critic")
packed = partial(packed_batches, max_tokens=100)
OLD_LOGPROBS = {
    to_trl: lambda columns: columns["logprobs"],
    to_verl: lambda rows: rows[0]["response_logprobs"],
    to_slime: lambda rows: rows[0]["rollout_log_probs"],
    padded_batch: lambda batch: batch.logprobs,
    packed: lambda batches: batches[0].logprobs,
}
CANNOT_RECOMPUTE = [to_nemo_rl, to_tinker, to_prime_rl]
ONE_TEMPERATURE = [*OLD_LOGPROBS, to_nemo_rl, to_tinker]
ALL = [*OLD_LOGPROBS, *CANNOT_RECOMPUTE]
REPLAYING = [partial(to_slime, top_p=0.9), to_prime_rl]
NEUTRAL = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "shaped_by": []}


def sampled(temperature=1.0, mode="processed", sets=None, **sampling):
    """A chat whose second call is as described, after one that any trainer at that temperature can score."""
    first = {"temperature": temperature or 1.0, "logprobs_mode": "processed"}
    second = {"temperature": temperature, "logprobs_mode": mode, "sampling": sampling}
    if sets:
        second["sampling_mask"] = sets
        first = {"sampling_mask": {"ids": [2, 9], "counts": [2]}}
    return [chat("r", first, second)]


SETS = {"ids": [4, 9, 5], "counts": [1, 2]}
UNSCORABLE = [
    (0.7, sampled(0.7, "raw"), "has raw logprobs, from before its temperature of 0.7"),
    (0.7, sampled(0.7, None), "has no logprobs_mode"),
    (0.7, sampled(0.7, "constrained"), "was sampled with a grammar"),
    (1.0, sampled(mode="constrained"), "was sampled with a grammar"),
    (1.0, sampled(shaped_by=["min_tokens"]), "was sampled with min_tokens"),
    (1.0, sampled(repetition_penalty=1.1), "was sampled with repetition_penalty=1.1"),
    (1.0, sampled(mode="raw", presence_penalty=0.5), "was sampled with presence_penalty=0.5"),
    (1.0, sampled(frequency_penalty=-0.5), "was sampled with frequency_penalty=-0.5"),
    (1.0, sampled(top_p=0.9), "was sampled with top_p=0.9"),
    (1.0, sampled(mode="raw", top_k=20), "was sampled with top_k=20"),
    (1.0, sampled(None, None, min_p=0.05), "was sampled with min_p=0.05"),
]


@pytest.mark.parametrize("layout", ALL)
@pytest.mark.parametrize(("temperature", "trajectories", "fault"), UNSCORABLE)
def test_logprobs_that_the_trainer_cannot_score_are_refused_or_left_off(layout, temperature, trajectories, fault):
    with pytest.raises(Invalid, match=f"rollout r: call b {fault}") as refusal:
        layout(trajectories, temperature=temperature)
    assert ("logprobs=False" in refusal.value.detail) == (layout in OLD_LOGPROBS)
    if layout in OLD_LOGPROBS:
        assert OLD_LOGPROBS[layout](layout(trajectories, temperature=temperature, logprobs=False)) is None


@pytest.mark.parametrize("layout", ALL)
@pytest.mark.parametrize(
    ("temperature", "trajectories"),
    [
        (0.7, sampled(0.7, **NEUTRAL)),
        (0.7, sampled(float(np.float32(0.7)))),
        (1.0, sampled(mode="raw", max_tokens=9)),
        (1.0, sampled(mode=None)),
        (0.7, [chat()]),
    ],
)
def test_logprobs_of_the_trainer_s_own_distribution_pass(layout, temperature, trajectories):
    assert layout(trajectories, temperature=temperature)


@pytest.mark.parametrize("layout", ONE_TEMPERATURE)
@pytest.mark.parametrize(
    ("trajectories", "fault"),
    [
        (sampled(0.7), "call a was sampled at temperature 0.7, but .* scores at 1.0"),
        (sampled(0.0), "call b has temperature 0"),
        (sampled(None, "raw"), "call b has raw logprobs but no temperature"),
        (sampled(None, "processed"), "call b has processed logprobs but no temperature"),
    ],
)
def test_another_temperature_is_refused_even_without_the_logprobs(layout, trajectories, fault):
    for logprobs in {True, layout not in OLD_LOGPROBS}:
        with pytest.raises(Invalid, match=fault):
            layout(trajectories, logprobs=logprobs)


@pytest.mark.parametrize("layout", ALL)
@pytest.mark.parametrize("temperature", [0, -1.0, float("nan"), "0.7"])
def test_no_trainer_scores_at_a_temperature_that_is_not_above_zero(layout, temperature):
    with pytest.raises(Invalid, match="pass the trainer's"):
        layout([masked()], temperature=temperature)


@pytest.mark.parametrize("layout", CANNOT_RECOMPUTE)
def test_a_trainer_that_needs_the_old_logprobs_is_never_left_without(layout):
    with pytest.raises(Invalid, match="cannot recompute"):
        layout([chat()], temperature=1.0, logprobs=False)


@pytest.mark.parametrize("layout", REPLAYING)
def test_truncation_passes_only_with_a_set_for_each_token_and_that_set_s_logprob(layout):
    assert layout(sampled(sets=SETS, top_p=0.9), temperature=1.0)
    for trajectories, fault in [
        (sampled(top_p=0.9), "not every token has its set"),
        (sampled(sets={"ids": [4], "counts": [1, 0]}, top_p=0.9), "not every token has its set"),
        (sampled(mode="raw", sets=SETS, top_p=0.9), "raw logprobs, from before truncation by top_p=0.9"),
        (sampled(mode=None, sets=SETS), "has no logprobs_mode"),
    ]:
        with pytest.raises(Invalid, match=fault):
            layout(trajectories, temperature=1.0)


@pytest.mark.parametrize("layout", [*ONE_TEMPERATURE, *(partial(each, replay=False) for each in REPLAYING)])
def test_the_logprobs_of_a_set_are_refused_where_the_set_is_not_replayed(layout):
    with pytest.raises(Invalid, match=r"call b was sampled with a sampling_mask, but .* over the whole vocabulary"):
        layout(sampled(sets=SETS), temperature=1.0)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("temperature", [None, 1.0])
def test_prime_rl_gets_no_guess_for_a_call_that_states_its_mode_but_no_temperature(mode, temperature):
    with pytest.raises(Invalid, match=f"call b has {mode} logprobs but no temperature; capture the one"):
        to_prime_rl(sampled(None, mode), temperature=temperature)


def test_only_the_refusal_of_a_grammar_names_the_flag_that_can_rule_one_out():
    for cause in ("grammar", "min_tokens"):
        with pytest.raises(Invalid) as refusal:
            to_tinker(sampled(shaped_by=[cause]))
        assert ("--enable-scale-out" in refusal.value.detail) == (cause == "grammar")
