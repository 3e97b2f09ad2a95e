"""Turns a reply into a `Trajectory`. Its calls and turns are many and plain, so they are not validated one by one."""

from typing import Any, TypeVar

from rollstitch.records.replies import read_reply
from rollstitch.records.trajectory import CallOutcome, Trajectory, Turn

Plain = TypeVar("Plain", CallOutcome, Turn)


def read_trajectory(reply: dict[str, Any]) -> Trajectory:
    samples = [sample | {"turns": []} for sample in reply["samples"]]
    trajectory = read_reply(Trajectory, reply | {"calls": [], "samples": samples})
    trajectory.calls = [_adopt(CallOutcome, fields) for fields in reply["calls"]]
    for sample, sent in zip(trajectory.samples, reply["samples"], strict=True):
        sample.turns = [_adopt(Turn, fields) for fields in sent["turns"]]
    return trajectory


def _adopt(kind: type[Plain], fields: dict[str, Any]) -> Plain:
    """Unlike the constructor, this copies nothing, and takes a field that a newer server has added."""
    value = object.__new__(kind)
    value.__dict__ = fields
    return value
