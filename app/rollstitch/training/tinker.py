"""The parts of a Tinker ``Datum``: the one shifted layout. Entry i of each loss input is about token i + 1."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rollstitch.records.trajectory import Trajectory
from rollstitch.training import columns
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Fitting, Layout, Row, select

_TINKER = Trainer("Tinker", to_recompute=None)


def to_tinker(
    trajectories: Sequence[Trajectory],
    *,
    temperature: float = 1.0,
    logprobs: bool = True,
    weigh_by_rollout: bool = False,
    **limits: Unpack[Fitting],
) -> Layout:
    """Tinker sums over tokens and has no mask, so context has an advantage of 0.

    ``weigh_by_rollout`` divides each advantage by its rollout's trained tokens, so that long rollouts count no more.
    """
    selection = select(trajectories, **limits)
    check_scoring(selection.rows, _TINKER, temperature, logprobs)
    return Layout((_datum(row, weigh_by_rollout) for row in selection.rows), selection)


def _datum(row: Row, weigh_by_rollout: bool) -> dict[str, Any]:
    sample = row.sample
    advantage = columns.required(row, "advantage") / (sample.rollout_trained_tokens if weigh_by_rollout else 1)
    return {
        "model_input": sample.token_ids[:-1].tolist(),
        "loss_fn_inputs": {
            "target_tokens": sample.token_ids[1:].astype(np.int64),
            "logprobs": sample.logprobs[1:].copy(),
            "advantages": columns.on_trained_tokens(row, advantage)[1:],
        },
    }
