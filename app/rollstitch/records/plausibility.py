"""A token's head and sampling set must be able to come from the distribution that it was drawn from.

Raises ``ValueError`` with a message that names the field.
"""

import numpy as np

from rollstitch.records.carrier import Carrier
from rollstitch.wire.arrays import Array

HIGHEST_LOGPROB = 1e-3
# Engines that keep logprobs in bfloat16 round each by up to 0.4%.
_MOST_MASS = 1.02
_ABSOLUTE, _RELATIVE = 2e-3, 1e-2
_SAME_DISTRIBUTION = "take heads and logprobs from the same distribution, or leave the heads out"


def check_heads(heads: Carrier, tokens: Array, logprobs: Array) -> None:
    values = heads.logprobs
    if values is None or not len(values):
        return
    if values[at := values.argmax()] > HIGHEST_LOGPROB:
        raise ValueError(f"top_logprobs.logprobs holds {values[at]} at index {at}; send log probabilities, not logits")
    has_row, offsets = heads.counts > 0, heads.offsets
    if (made_up := ~has_row & (logprobs == 0)).any():
        raise ValueError(
            f"generated token {made_up.argmax()} has a logprob of 0 and, unlike others, no head, which is how an "
            "engine reports a drafted token; turn speculative decoding off"
        )

    own = np.flatnonzero(heads.ids == tokens.repeat(heads.counts))
    rows = offsets.searchsorted(own, "right") - 1
    expected = logprobs[rows]
    if (differs := np.abs(values[own] - expected) > _ABSOLUTE - _RELATIVE * expected).any():
        at = differs.argmax()
        raise ValueError(
            f"top_logprobs gives generated token {rows[at]} a logprob of {values[own[at]]}, but generation_log_probs "
            f"gives it {expected[at]}; {_SAME_DISTRIBUTION}"
        )

    mass = np.exp(logprobs)  # the token's own share, which a row that names it holds already
    mass[rows] = 0
    mass[has_row] += np.add.reduceat(np.exp(values), offsets[:-1][has_row])
    if mass[at := mass.argmax()] > _MOST_MASS:
        raise ValueError(
            f"top_logprobs gives generated token {at} probabilities that sum to {mass[at]:.3g}; {_SAME_DISTRIBUTION}"
        )


def check_sampling_sets(sets: Carrier, tokens: Array) -> None:
    # No id comes twice in a set, so one match for each set means that every set has its token.
    matches = np.flatnonzero(sets.ids == tokens.repeat(sets.counts))
    if len(matches) != np.count_nonzero(sets.counts):
        lacking = sets.counts > 0
        lacking[sets.offsets.searchsorted(matches, "right") - 1] = False
        raise ValueError(
            f"sampling_mask lacks generated token {lacking.argmax()}, so it cannot be the set that it was drawn from; "
            "send each token's own set"
        )
