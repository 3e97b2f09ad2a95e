"""What slime's ``Sample.from_dict`` takes. Its ids are integers, so ours travel in ``metadata``."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rollstitch.records.arrays import INT32
from rollstitch.records.trajectory import Trajectory
from rollstitch.training import columns
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Layout, Limits, Row, select

_SLIME = Trainer("slime", to_replay_sets="pass replay=True and, as top_p=, a --rollout-top-p below 1")
_STATUSES: dict[str | None, str] = {"length": "truncated", "abort": "aborted"}


def to_slime(
    trajectories: Sequence[Trajectory],
    *,
    temperature: float = 1.0,
    top_p: float = 1.0,
    logprobs: bool = True,
    first_index: int = 0,
    first_group_index: int = 0,
    one_row_per_rollout: bool = False,
    placeholder_reward: float | None = None,
    replay: bool = True,
    **limits: Unpack[Limits],
) -> Layout:
    """Rollouts and groups are numbered in order, from ``first_index`` and ``first_group_index``."""
    selection = select(trajectories, one_row_per_rollout=one_row_per_rollout, **limits)
    rows = selection.rows
    # slime ignores the sets unless its own top_p is below 1.
    check_scoring(rows, _SLIME, temperature, logprobs, replays_sets=replay and top_p != 1)
    group_ids = dict.fromkeys(trajectory.group_id for trajectory in trajectories)
    groups = {group_id: number for number, group_id in enumerate(group_ids, first_group_index)}
    samples = [
        _sample(row, logprobs, first_index + row.index, groups[row.trajectory.group_id], placeholder_reward)
        for row in rows
    ]
    if replay and (routes := columns.routes(rows)):
        for sample, experts in zip(samples, routes, strict=True):
            sample["rollout_routed_experts"] = experts.astype(INT32)
    if replay and (all_sets := columns.sampling_sets(rows)):
        for sample, row, sets in zip(samples, rows, all_sets, strict=True):
            sample["rollout_top_p_token_ids"] = sets.ids.tolist()
            sample["rollout_top_p_token_offsets"] = sets.offsets[row.prompt_length :].tolist()
    return Layout(samples, selection)


def _sample(row: Row, logprobs: bool, index: int, group_index: int, placeholder_reward: float | None) -> dict[str, Any]:
    sample, start = row.sample, row.prompt_length
    return {
        "index": index,
        "rollout_id": index,  # shared by a rollout's samples, so that slime weighs it once
        "group_index": group_index,
        "tokens": sample.token_ids.tolist(),
        "response_length": row.length - start,
        "loss_mask": sample.loss_mask[start:].view(np.uint8).tolist(),
        "rollout_log_probs": sample.logprobs[start:].tolist() if logprobs else None,
        "reward": placeholder_reward if row.left_out else columns.required(row, "reward"),
        "status": "failed" if row.left_out else _STATUSES.get(sample.turns[-1].finish_reason, "completed"),
        "remove_sample": row.left_out is not None,
        "weight_versions": [str(span["version"]) for span in sample.weight_versions],
        "metadata": row.provenance(),
    }
