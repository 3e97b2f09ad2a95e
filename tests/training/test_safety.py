"""What every layout refuses, or lists."""

from functools import partial
from itertools import compress

import pytest

from rollstitch import Invalid, training
from rollstitch.training import LeftOut, padded_batch, to_tinker, to_trl
from tests.support import call
from tests.training.rollouts import chat, fork, masked, rollout, routed

to_slime = partial(training.to_slime, baseline="critic")
to_verl = partial(training.to_verl, baseline="critic")
to_nemo_rl = partial(training.to_nemo_rl, baseline="critic")
to_prime_rl = partial(training.to_prime_rl, temperature=1.0)
packed = partial(training.packed_batches, max_tokens=100)
LISTING = [to_verl, to_slime, to_nemo_rl, to_prime_rl, to_tinker, padded_batch, packed]


def rollout_ids(result):
    if isinstance(result, training.PackedBatches):
        return [rollout_id for batch in result for rollout_id in batch.rollout_ids]
    if isinstance(result, training.Layout):
        trains = [1 in row.get("loss_mask", row.get("response_mask", [1])) for row in result]
        return list(compress(result.rollout_ids, trains))
    return result.rollout_ids


@pytest.mark.parametrize("layout", LISTING)
def test_what_is_masked_or_too_long_is_listed_and_gives_no_row_that_trains(layout):
    result = layout([masked(), chat(), fork()], max_length=5, too_long="leave_out")
    assert rollout_ids(result) == ["fork", "fork"]
    assert result.left_out == [
        LeftOut("masked", "masked", "multiple_chains"),
        LeftOut("chat", "too_long", "sample 0 has 6 tokens, over the limit of 5"),
    ]
    assert rollout_ids(layout([masked()])) == rollout_ids(layout([])) == []


def test_a_trajectory_that_its_reader_masks_does_not_train():
    trajectory = chat()
    trajectory.mask_sample = True
    assert to_trl([trajectory])["env_mask"] == [[0]]


@pytest.mark.parametrize("layout", [to_trl, *LISTING])
def test_long_samples_repeats_media_and_a_misspelt_policy_are_errors(layout):
    with pytest.raises(Invalid, match="rollout chat: sample 0 has 6 tokens, over the limit of 5"):
        layout([chat()], max_length=5)
    with pytest.raises(Invalid, match="given twice"):
        layout([chat()] * 2)
    with pytest.raises(Invalid, match="too_long is 'cut'"):
        layout([chat()], too_long="cut")
    seeing = rollout("r", [call("a", [1, 99], [2], media=[{"offset": 1, "length": 1, "digest": "d"}])])
    with pytest.raises(Invalid, match="rollout r was sampled with media"):
        layout([seeing])
    assert layout([seeing], allow_media=True)


@pytest.mark.parametrize("layout", [to_verl, to_slime, to_nemo_rl, padded_batch, packed])
def test_a_missing_reward_is_never_zero(layout):
    with pytest.raises(Invalid, match="rollout bare has no reward"):
        layout([chat(reward=0.0), chat("bare", reward=None)])


@pytest.mark.parametrize("layout", [to_prime_rl, to_tinker, padded_batch, packed])
def test_a_missing_advantage_is_never_zero(layout):
    with pytest.raises(Invalid, match="rollout bare has no advantage"):
        layout([chat(advantage=0.0), chat("bare", advantage=None)])


@pytest.mark.parametrize("layout", [to_verl, to_slime, to_nemo_rl, to_prime_rl, padded_batch, packed])
def test_routes_are_replayed_for_every_row_or_for_none(layout):
    mixed = [chat(), routed()[0]]
    with pytest.raises(Invalid, match="rollout chat has no routed_experts"):
        layout(mixed)
    assert rollout_ids(layout(mixed, replay=False)) == ["chat", "routed"]
    with pytest.raises(Invalid, match="one model at a time"):
        layout([routed()[0], rollout("other", [call("a", [1], [2], routed_experts=[[[3]]])])])
