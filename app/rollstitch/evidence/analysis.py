"""The statistics of evidence. The scene is the unit, and each figure stands beside the counts that support it.

A figure that cannot be measured is null; a 0 was measured.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstitch.errors import TooLarge
from rollstitch.evidence.document import Evidence
from rollstitch.evidence.flat import Table, flatten
from rollstitch.evidence.requests import Tabulation
from rollstitch.evidence.schema import Column, Grains, length
from rollstitch.evidence.vectors import among, column_of, counts, greatest, least, mean, numbers, share
from rollstitch.records.validation import validated
from rollstitch.wire.arrays import Array

COMPUTED_TABLES = ("family_by_scene", "all_steps_by_scene", "risk_set", "risk_set_by_scene")
_MOST_RISK_ROWS = 2**20


@dataclass(frozen=True, slots=True)
class FamilyByScene:
    scene: Column[int]
    family: Column[str]
    candidates: Column[int]
    trained: Column[int]
    failed: Column[int]
    yield_: Column[float]
    finite_gains: Column[int]
    mean_gain: Column[float | None]
    states: Column[int]  # of the scene
    states_with_gain: Column[int]  # from any family
    exclusive_best_states: Column[int]
    exclusive_best_fraction: Column[float | None]


@dataclass(frozen=True, slots=True)
class AllStepsByScene:
    scene: Column[int]
    rollouts: Column[int]
    masked_rollouts: Column[int]
    rewarded_rollouts: Column[int]
    mean_reward: Column[float | None]
    chains: Column[int]
    last_step: Column[int | None]
    candidates: Column[int]
    trained: Column[int]
    failed: Column[int]
    yield_: Column[float | None]
    finite_gains: Column[int]
    mean_gain: Column[float | None]
    states: Column[int]
    states_with_gain: Column[int]
    tied_states: Column[int]
    mean_best_gain: Column[float | None]


@dataclass(frozen=True, slots=True)
class RiskSet:
    step: Column[int]
    scenes_at_risk: Column[int]
    at_risk: Column[int]
    ended: Column[int]
    cut_short: Column[int]
    continuing: Column[int]


@dataclass(frozen=True, slots=True)
class RiskSetByScene:
    scene: Column[int]
    step: Column[int]
    at_risk: Column[int]
    ended: Column[int]
    cut_short: Column[int]
    continuing: Column[int]


@dataclass(frozen=True, slots=True)
class Figures:
    family_by_scene: FamilyByScene
    all_steps_by_scene: AllStepsByScene
    risk_set: RiskSet
    risk_set_by_scene: RiskSetByScene


def tables(evidence: Evidence | dict[str, Any], horizon: int) -> dict[str, Table]:
    """The risk set covers steps 0 to ``horizon - 1``. A payload is verified first."""
    request = validated(Tabulation, {"evidence": evidence, "horizon": horizon})
    strata, found = request.evidence.strata, figures(request)
    return {name: flatten(strata, [getattr(each, name) for each in found], name) for name in COMPUTED_TABLES}


def figures(request: Tabulation) -> list[Figures]:
    strata, horizon = request.evidence.strata, request.horizon
    if len(strata) * horizon > _MOST_RISK_ROWS:
        raise TooLarge("too_large", f"the risk set would have over {_MOST_RISK_ROWS} rows; lower horizon")
    return [Figures(*_by_scene(each.tables), *_risk(each.tables, horizon)) for each in strata]


def _tally(groups: Array, size: int) -> Array:
    return np.bincount(groups, minlength=size)


def _by_scene(grains: Grains) -> tuple[FamilyByScene, AllStepsByScene]:
    calls, n_scenes, n_states = grains.candidates, length(grains.scenes), length(grains.states)
    rollout_scene, state_scene = counts(grains.rollouts.scene), counts(grains.states.scene)
    scene, state, gain = rollout_scene[counts(calls.rollout)], counts(calls.state), numbers(calls.gain)
    trained, failed = among(calls.disposition, ["trained"]), among(calls.disposition, ["missing", "cancelled"])
    families = sorted(set(calls.family))
    codes = {name: code for code, name in enumerate(families)}
    family = counts([codes[name] for name in calls.family])
    pairs, pair = np.unique(scene * len(families) + family, return_inverse=True)
    pair_scene, pair_family = np.divmod(pairs, max(len(families), 1))

    def outcomes(groups: Array, size: int) -> tuple[Array, ...]:
        allocated, kept = _tally(groups, size), _tally(groups[trained], size)
        return allocated, kept, _tally(groups[failed], size), share(kept, allocated), *mean(groups, gain, size)

    scored = np.flatnonzero((state >= 0) & ~np.isnan(gain))
    best = greatest(state[scored], gain[scored], n_states, np.nan)
    top = scored[gain[scored] == best[state[scored]]]
    # One family alone is best exactly when the first and the last of those that reach the best are the same.
    winner = greatest(state[top], pair[top], n_states, -1)
    is_alone = winner == least(state[top], pair[top], n_states)
    wins = _tally(winner[is_alone], len(pairs))
    states, (with_gain, mean_best) = _tally(state_scene, n_scenes), mean(state_scene, best, n_scenes)
    is_covered = with_gain == states
    fraction = np.where(is_covered[pair_scene], share(wins, states[pair_scene]), np.nan)

    by_family = (*outcomes(pair, len(pairs)), states[pair_scene], with_gain[pair_scene], wins, fraction)
    by_scene = (
        np.arange(n_scenes),
        _tally(rollout_scene, n_scenes),
        _tally(rollout_scene[np.array(grains.rollouts.masked, bool)], n_scenes),
        *mean(rollout_scene, numbers(grains.rollouts.reward), n_scenes),
        _tally(rollout_scene[counts(grains.chains.rollout)], n_scenes),
        greatest(state_scene, counts(grains.states.step), n_scenes, -1),
        *outcomes(scene, n_scenes),
        states,
        with_gain,
        _tally(state_scene[(winner >= 0) & ~is_alone], n_scenes),
        np.where(is_covered, mean_best, np.nan),
    )
    names = tuple(families[code] for code in pair_family.tolist())
    family_table = FamilyByScene(column_of(pair_scene), names, *map(column_of, by_family))
    return family_table, AllStepsByScene(*map(column_of, by_scene))


def _risk(grains: Grains, horizon: int) -> tuple[RiskSet, RiskSetByScene]:
    n_scenes, last = length(grains.scenes), counts(grains.chains.last_step)
    scene, finished = counts(grains.rollouts.scene)[counts(grains.chains.rollout)], grains.chains.ending
    # A scene has a row for each step that one of its chains reaches.
    depth = np.minimum(greatest(scene, last, n_scenes, -1) + 1, horizon)
    start, row_scene = depth.cumsum() - depth, np.repeat(np.arange(n_scenes), depth)
    step = np.arange(len(row_scene)) - start[row_scene]
    stops, ends, row = last < horizon, among(finished, ["finished"]), start[scene] + last
    ended, cut_short = _tally(row[stops & ends], len(step)), _tally(row[stops & ~ends], len(step))
    gone = (ended + cut_short).cumsum() - ended - cut_short
    at_risk = _tally(scene, n_scenes)[row_scene] - (gone - gone[start[row_scene]])
    columns = at_risk, ended, cut_short, at_risk - ended - cut_short
    totals = (np.bincount(step, column, horizon).astype(np.int64) for column in columns)
    return (
        RiskSet(*map(column_of, (np.arange(horizon), _tally(step, horizon), *totals))),
        RiskSetByScene(*map(column_of, (row_scene, step, *columns))),
    )
