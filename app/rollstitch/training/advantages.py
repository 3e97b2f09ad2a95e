"""Group-relative advantages. A rollout has one vote, however many samples it has."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from rollstitch.records.requests import Estimator
from rollstitch.records.trajectory import Trajectory

GRPO_EPSILON = 1e-6


def advantages(trajectories: Sequence[Trajectory], estimator: Estimator) -> list[float | None]:
    """One per trajectory; None where it is masked or has no reward. Those without a ``group_id`` are one group."""
    groups: dict[str | None, dict[int, float]] = defaultdict(dict)
    for index, trajectory in enumerate(trajectories):
        if not trajectory.mask_sample and trajectory.reward is not None:
            groups[trajectory.group_id][index] = trajectory.reward
    found: dict[int, float] = {}
    for rewards in groups.values():
        found.update(zip(rewards, _within_group(list(rewards.values()), estimator), strict=True))
    return [found.get(index) for index in range(len(trajectories))]


def _within_group(rewards: list[float], estimator: Estimator) -> list[float]:
    count = len(rewards)
    if min(rewards) == max(rewards):
        return [0.0] * count
    # Exact arithmetic, so the order of the batch cannot change a result.
    mean = statistics.mean(rewards)
    if estimator == "grpo":
        spread = statistics.stdev(rewards) + GRPO_EPSILON
        return [(reward - mean) / spread for reward in rewards]
    scale = count / (count - 1) if estimator == "rloo" else 1.0
    return [(reward - mean) * scale for reward in rewards]
