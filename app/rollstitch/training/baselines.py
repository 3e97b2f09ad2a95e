"""What goes in the reward's place, for a trainer that works out advantages from it."""

from collections.abc import Sequence
from typing import Literal, get_args

from rollstitch.errors import Invalid, shown
from rollstitch.training import columns
from rollstitch.training.selection import Row

# What the trainer is set to subtract from a reward: its group's mean, a critic's value, or nothing.
Baseline = Literal["group", "critic", "none"]


def rewards_for(rows: Sequence[Row], baseline: Baseline) -> list[float]:
    """A trainer that subtracts nothing gets the advantage. A masked rollout's placeholder gets 0."""
    if baseline not in get_args(Baseline):
        raise Invalid("invalid_request", f'baseline is {shown(baseline)}; use "group", "critic" or "none"')
    name: columns.Score = "advantage" if baseline == "none" else "reward"
    return [0.0 if row.is_masked else columns.required(row, name) for row in rows]


def wrong_baseline(row: Row, fault: str) -> Invalid:
    return Invalid("wrong_baseline", f"rollout {row.rollout_id} {fault}")
