"""What TRL's ``rollout_func`` returns. TRL pairs rows with its prompts by position, so no rollout loses its place."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rollstitch.records.trajectory import Trajectory
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Limits, select

_TRL = Trainer("TRL")
_PROVENANCE = ("rollout_id", "advantage", "rollout_trained_tokens", "left_out")


def to_trl(
    trajectories: Sequence[Trajectory],
    *,
    temperature: float = 1.0,
    logprobs: bool = True,
    one_row_per_rollout: bool = True,
    **limits: Unpack[Limits],
) -> dict[str, Any]:
    """A dict of lists. TRL hands the columns that it does not know, such as ``reward``, to the reward functions.

    What is left out has a row with nothing to train on, a ``reward`` of None, and the reason in ``left_out``.
    """
    rows = select(trajectories, placeholders=True, one_row_per_rollout=one_row_per_rollout, **limits).rows
    check_scoring(rows, _TRL, temperature, logprobs)
    provenance = [row.provenance() for row in rows]
    return {
        "prompt_ids": [row.sample.token_ids[: row.prompt_length].tolist() for row in rows],
        "completion_ids": [row.sample.token_ids[row.prompt_length :].tolist() for row in rows],
        "logprobs": [row.sample.logprobs[row.prompt_length :].tolist() for row in rows] if logprobs else None,
        "env_mask": [row.sample.loss_mask[row.prompt_length :].view(np.uint8).tolist() for row in rows],
        "reward": [row.score("reward") for row in rows],
        **{name: [each[name] for each in provenance] for name in _PROVENANCE},
    }
