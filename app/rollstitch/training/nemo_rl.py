"""The result that NeMo RL reads from NeMo Gym: a Responses object in which each prompt extends all before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from rollstitch.records.arrays import Array
from rollstitch.records.response import response_of
from rollstitch.records.trajectory import Trajectory
from rollstitch.training import columns
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Layout, Limits, Row, select

_NEMO_RL = Trainer("NeMo RL", to_recompute=None)


def to_nemo_rl(
    trajectories: Sequence[Trajectory],
    *,
    temperature: float = 1.0,
    logprobs: bool = True,
    replay: bool = True,
    routes_dtype: str = "int16",
    **limits: Unpack[Limits],
) -> Layout:
    """One result a sample. ``routes_dtype`` is NeMo RL's ``routed_experts_dtype``, which it casts to unchecked.

    There are no placeholders: NeMo RL trains on every generated token of a response, and refuses one that has none.
    """
    selection = select(trajectories, **limits)
    check_scoring(selection.rows, _NEMO_RL, temperature, logprobs)
    routes = columns.routes(selection.rows, routes_dtype) if replay else None
    results = [
        _result(row, columns.with_filler(routes[number], routes_dtype) if routes else None)
        for number, row in enumerate(selection.rows)
    ]
    return Layout(results, selection)


def _result(row: Row, experts: Array | None) -> dict[str, Any]:
    trained = int(np.count_nonzero(row.sample.loss_mask))
    bare = replace(
        row.sample, rollout_trained_tokens=trained, top_logprobs=None, sampling_mask=None, routed_experts=None
    )
    response = response_of(replace(row.trajectory, samples=[bare]))
    # Slices of one list share its integers, which matters because every prompt repeats the history.
    tokens = bare.token_ids.tolist()
    carrying = (item for item in response["output"] if "generation_token_ids" in item)
    for item, turn in zip(carrying, bare.turns, strict=True):
        item["prompt_token_ids"] = tokens[: turn.start]
        item["generation_token_ids"] = tokens[turn.start : turn.end]
        item["generation_log_probs"] = item["generation_log_probs"].tolist()
        if experts is not None:
            item["routed_experts"] = experts[: turn.end]
    return {"response": response, "reward": columns.required(row, "reward"), **row.provenance()}
