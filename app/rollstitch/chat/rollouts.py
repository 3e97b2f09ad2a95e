"""Chooses the sealed rollouts to learn from, and the side of each. Every one that is left out is counted by cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rollstitch.chat.requests import SPLITS, RolloutExamplesRequest, RolloutReport, Split
from rollstitch.chat.split import held_out, lot
from rollstitch.records.requests import State


@dataclass(frozen=True, slots=True)
class Candidate:
    rollout_id: str
    state: State
    is_masked: bool
    reward: float | None
    group_id: str | None
    task_id: str | None
    ending: str | None = None

    @property
    def task(self) -> str:
        return self._first_known(task=self.task_id, group=self.group_id)

    @property
    def group(self) -> str:
        return self._first_known(group=self.group_id, task=self.task_id)

    def _first_known(self, **labels: str | None) -> str:
        known = (f"{kind} {label}" for kind, label in labels.items() if label is not None)
        return next(known, f"rollout {self.rollout_id}")


def leave_out(report: RolloutReport, cause: str) -> None:
    report.left_out[cause] = report.left_out.get(cause, 0) + 1


def choose(
    candidates: Iterable[Candidate], request: RolloutExamplesRequest, report: RolloutReport
) -> list[tuple[Candidate, Split]]:
    eligible: Iterable[Candidate] = _eligible(candidates, request, report)
    if request.best_of_group:  # a retired rollout still competes, so that a worse one never passes for the best
        eligible = _best(eligible, report)
    chosen = []
    for candidate in eligible:
        if candidate.state == "retired":
            leave_out(report, "retired")
        else:
            chosen.append(candidate)
    lots = np.array([lot(b"task", each.task.encode(), request.seed) for each in chosen], np.uint64)
    is_held_out = held_out(lots, request.validation_fraction)
    if is_held_out.all():  # something must be left to train on
        is_held_out = lots < lots.max(initial=0)
    return [(each, SPLITS[side]) for each, side in zip(chosen, is_held_out.tolist(), strict=True)]


def _eligible(
    candidates: Iterable[Candidate], request: RolloutExamplesRequest, report: RolloutReport
) -> Iterator[Candidate]:
    for candidate in candidates:
        report.rollouts += 1
        if candidate.state == "open":
            leave_out(report, "open")
        elif candidate.is_masked:
            leave_out(report, "masked")
        elif candidate.ending is not None and candidate.ending != "completed":
            leave_out(report, candidate.ending)
        elif candidate.reward is None and (request.best_of_group or request.min_reward is not None):
            leave_out(report, "no_reward")
        elif request.min_reward is not None and (candidate.reward or 0) < request.min_reward:
            leave_out(report, "below_min_reward")
        else:
            yield candidate


def _best(candidates: Iterable[Candidate], report: RolloutReport) -> Iterable[Candidate]:
    def rank(candidate: Candidate) -> tuple[float, bool, str]:
        return -(candidate.reward or 0), candidate.state == "retired", candidate.rollout_id

    best: dict[str, Candidate] = {}
    for candidate in candidates:
        if (rival := best.setdefault(candidate.group, candidate)) is not candidate:
            best[candidate.group] = min(rival, candidate, key=rank)
            leave_out(report, "not_best")
    return best.values()
