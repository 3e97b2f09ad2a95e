"""The keywords of verl's ``AgentLoopOutput``. An agent loop owes one output a prompt, so no rollout loses its place."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from rollstitch.records.trajectory import Trajectory
from rollstitch.training import columns
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Layout, Limits, Row, select

_VERL = Trainer("verl", to_recompute="pass logprobs=False and set rollout.calculate_log_probs=False")


def to_verl(
    trajectories: Sequence[Trajectory],
    *,
    temperature: float = 1.0,
    logprobs: bool = True,
    one_row_per_rollout: bool = True,
    placeholder_reward: float | None = None,
    replay: bool = True,
    routes_dtype: str = "int16",
    **limits: Unpack[Limits],
) -> Layout:
    """``routed_experts`` is [T, layers, k]; its last row is a filler of zeros."""
    selection = select(trajectories, one_row_per_rollout=one_row_per_rollout, **limits)
    check_scoring(selection.rows, _VERL, temperature, logprobs)
    outputs = [_output(row, logprobs, placeholder_reward) for row in selection.rows]
    if replay and (routes := columns.routes(selection.rows, routes_dtype)):
        for output, experts in zip(outputs, routes, strict=True):
            output["routed_experts"] = filled = columns.with_filler(experts, routes_dtype)
            filled[-1] = 0
    return Layout(outputs, selection)


def _output(row: Row, logprobs: bool, placeholder_reward: float | None) -> dict[str, Any]:
    sample, start = row.sample, row.prompt_length
    return {
        "prompt_ids": sample.token_ids[:start].tolist(),
        "response_ids": sample.token_ids[start:].tolist(),
        "response_mask": sample.loss_mask[start:].view(np.uint8).tolist(),
        "response_logprobs": sample.logprobs[start:].tolist() if logprobs else None,
        "reward_score": placeholder_reward if row.left_out else columns.required(row, "reward"),
        "num_turns": 2 * len(sample.turns),  # verl counts what precedes each reply as a turn too
        "metrics": {},
        "extra_fields": row.provenance(),
    }
