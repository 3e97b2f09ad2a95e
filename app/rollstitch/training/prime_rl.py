"""The fields of prime-rl's ``TrainingSample``: every list has one entry a token."""

from collections.abc import Sequence
from typing import Any, Unpack

from rollstitch.records.trajectory import Trajectory
from rollstitch.training import columns
from rollstitch.training.scoring import Trainer, check_scoring
from rollstitch.training.selection import Fitting, Layout, select

_PRIME_RL = Trainer("prime-rl", to_recompute=None, to_replay_sets="pass replay=True", temperature_by_token=True)


def to_prime_rl(
    trajectories: Sequence[Trajectory],
    *,
    env_name: str = "rollstitch",
    temperature: float | None = None,
    logprobs: bool = True,
    replay: bool = True,
    **limits: Unpack[Fitting],
) -> Layout:
    """``temperature`` is for calls that state neither one nor a mode. The last row of the routes is a filler."""
    selection = select(trajectories, **limits)
    rows = selection.rows
    check_scoring(rows, _PRIME_RL, temperature, logprobs, replays_sets=replay)
    samples: list[dict[str, Any]] = [
        {
            "token_ids": row.sample.token_ids.tolist(),
            "mask": row.sample.loss_mask.tolist(),
            "logprobs": row.sample.logprobs.tolist(),
            "temperatures": columns.temperatures(row, temperature).tolist(),
            "env_name": env_name,
        }
        for row in rows
    ]
    if advantages := columns.all_or_none(rows, "advantage"):
        for sample, row, advantage in zip(samples, rows, advantages, strict=True):
            sample["advantages"] = columns.on_trained_tokens(row, advantage).tolist()
    if replay and (routes := columns.routes(rows)):
        dtype = columns.narrowest_dtype(routes)  # one for all, because prime-rl packs by joining bytes
        for sample, experts in zip(samples, routes, strict=True):
            filled = columns.with_filler(experts, dtype)
            sample["routed_experts"] = {"data": filled.tobytes(), "shape": list(filled.shape), "dtype": dtype}
    if replay and (all_sets := columns.sampling_sets(rows)):
        for sample, sets in zip(samples, all_sets, strict=True):
            sample["sampling_mask"] = {"ids": sets.ids.tobytes(), "counts": sets.counts.tobytes()}
    return Layout(samples, selection)
