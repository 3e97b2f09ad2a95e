"""A stratum's chains: the paths from a root to a last call, without abandoned retries or what follows the terminal."""

import numpy as np

from rollstitch.evidence.schema import Candidates, Chains, Ending
from rollstitch.evidence.vectors import among, column_of
from rollstitch.records.arrays import Array

_CUT_OFF = frozenset(["length", "max_tokens", "max_output_tokens", "abort", "content_filter", "error"])


def chains_of(calls: Candidates, rollout: Array, parent: Array, step: Array, masked: tuple[bool, ...]) -> Chains:
    own, has_parent = np.arange(len(parent)), parent >= 0
    trained = among(calls.disposition, ["trained"])
    untrained = among(calls.disposition, ["not_selected", "quarantined"])

    def without_child_in(group: Array) -> Array:
        return np.asarray(group & (np.bincount(parent[group & has_parent], minlength=len(parent)) == 0))

    last_trained = without_child_in(trained)
    is_past_the_end = last_trained[_top(np.where(trained | ~has_parent, own, parent))]
    leaf = np.flatnonzero(last_trained | (without_child_in(untrained) & ~is_past_the_end))

    def ending(call: int) -> Ending:
        if masked[calls.rollout[call]]:
            return "masked"
        if calls.disposition[call] == "quarantined":
            return "quarantined"
        return "truncated" if calls.finish_reason[call] in _CUT_OFF else "finished"

    root = _top(np.where(has_parent, parent, own))[leaf]
    columns = map(column_of, (rollout[leaf], root, leaf, step[leaf], trained[leaf]))
    return Chains(*columns, ending=tuple(map(ending, leaf.tolist())))  # type: ignore[misc]


def _top(above: Array) -> Array:
    """Where following ``above`` ends, for every row at once. Each round doubles the distance."""
    while not np.array_equal(further := above[above], above):
        above = further
    return above
