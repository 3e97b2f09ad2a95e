"""Assembles a case in many arrival orders, which must agree, and reads the answer as plain values."""

import dataclasses
import itertools
import random

import numpy as np

from rollstitch import assemble
from tests.support import call

MODES = ("single", "terminal", "forest", "per_request")
ROLLOUT_ID = call("a", [1], [2])["rollout_id"]


def plain(value):
    """Dataclasses and arrays as dicts and lists, so that `==` compares them."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def answer(trajectory):
    """All that arrival order must not change. A reason's detail may cite a record's index, so it is left out."""
    reasons = [(reason.code, list(reason.call_ids)) for reason in trajectory.mask_reasons]
    return (
        reasons,
        plain(trajectory.metrics),
        plain(trajectory.calls),
        plain(trajectory.breaks),
        plain(trajectory.samples),
    )


def arrival_orders(records):
    if len(records) <= 4:
        return [list(order) for order in itertools.permutations(records)]
    rng = random.Random(0)
    return [records, records[::-1], *(rng.sample(records, len(records)) for _ in range(10))]


def in_any_order(records, **facts_and_view):
    first, *others = (assemble(order, **facts_and_view) for order in arrival_orders(records))
    for other in others:
        assert answer(other) == answer(first)
    assert first.mask_sample == bool(first.mask_reasons) == (not first.samples)
    return first


def reasons(trajectory):
    return {reason.code for reason in trajectory.mask_reasons}


def blamed(trajectory, code):
    return {call_id for reason in trajectory.mask_reasons if reason.code == code for call_id in reason.call_ids}


def chains(trajectory):
    """The calls that train, sample by sample."""
    return [[turn.model_call_id for turn in sample.turns] for sample in trajectory.samples]


def dispositions(trajectory):
    return {entry.model_call_id: entry.disposition for entry in trajectory.calls}


def parents(trajectory):
    return {entry.model_call_id: entry.parent_call_id for entry in trajectory.calls}
