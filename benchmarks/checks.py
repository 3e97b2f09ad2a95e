"""A figure counts only if its result is exactly right. A wrong result ends the run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import Arrays, Rollout


class WrongResult(Exception):
    pass


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise WrongResult(fault)


def check(side: str, rollouts: Sequence[Rollout], delivered: Sequence[Sequence[Any]]) -> None:
    """`delivered` holds each rollout's samples, as `Arrays` or `rollstitch.Sample`."""
    for index, (rollout, samples) in enumerate(zip(rollouts, delivered, strict=True)):
        place = f"{side}, rollout {index}"
        require(len(samples) == len(rollout.expected), f"{place}: {len(samples)} samples, not {len(rollout.expected)}")
        for sample, expected in zip(samples, rollout.expected, strict=True):
            _check_sample(place, sample, expected)


def _check_sample(place: str, sample: Any, expected: Arrays) -> None:
    def same(name: str, found: Any, wanted: np.ndarray) -> None:
        require(isinstance(found, np.ndarray) and np.array_equal(found, wanted), f"{place}: wrong {name}")

    for name in ("token_ids", "loss_mask", "logprobs", "routed_experts"):
        if (wanted := getattr(expected, name)) is not None:
            same(name, getattr(sample, name), wanted)
    for name, wanted in (expected.top_logprobs or {}).items():
        same(f"top_logprobs.{name}", getattr(sample.top_logprobs, name, None), wanted)
