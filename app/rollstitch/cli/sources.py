"""Turns the paths given to `push` into records, one line at a time, each with the place it came from.

Every path is checked before the first record is read: part of a rollout could pass for a shorter one.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rollstitch.cli import gym
from rollstitch.cli.lines import STDIN, Lines, file_lines, open_lines
from rollstitch.cli.terminal import fail
from rollstitch.records.capture import BadRecord, read_record
from rollstitch.records.fields import is_id
from rollstitch.records.stand_in import stand_in


@dataclass(frozen=True, slots=True)
class Line:
    place: str  # file:line
    record: dict[str, Any]
    size: int = 0
    fault: str | None = None  # why the line itself could not be sent; `record` then stands in for it


@dataclass(frozen=True, slots=True)
class RecordSource:
    lines: Iterator[Line]
    size: int | None  # bytes of text; unknown for a pipe


def open_sources(paths: list[Path], cleanup: ExitStack) -> list[RecordSource]:
    sources = []
    gym_rollouts: dict[gym.RolloutFiles, None] = {}  # an ordered set: `folder/*` names each rollout several times
    for path in paths:
        if path != STDIN and path.is_dir():
            if not (found := gym.rollouts_in(path)):
                fail(f"{path} holds no NeMo Gym captures (*.tokens.jsonl); name the JSON Lines files themselves")
            gym_rollouts.update(dict.fromkeys(found))
        elif path.is_file() and (rollout := gym.rollout_of(path)):
            gym_rollouts[rollout] = None
        else:
            sources.append(_source(open_lines(path, cleanup)))
    return sources + [_gym_rollout(rollout) for rollout in gym_rollouts]


def _source(lines: Lines) -> RecordSource:
    return RecordSource((_line(*value) for value in lines.values), lines.size)


def _line(place: str, value: Any, size: int) -> Line:
    if isinstance(value, dict) or not isinstance(bad := read_record(value), BadRecord):
        return Line(place, value, size)
    return Line(place, stand_in(asdict(bad)), size, f"{bad.detail} ({bad.code})")


def _gym_rollout(rollout: gym.RolloutFiles) -> RecordSource:
    captures = _source(file_lines(rollout.captures)) if rollout.captures.exists() else RecordSource(iter(()), 0)

    def lines() -> Iterator[Line]:
        # Events go first, so that a push that is cut short leaves the rollout masked.
        yield from (Line(place, event) for place, event in gym.events(rollout))
        for line in captures.lines:
            if not (is_id(line.record.get("rollout_id")) and is_id(line.record.get("model_call_id"))):
                # The line does not say whose it is, but the file's name does.
                yield Line(line.place, gym.lost(rollout, "a line of its NeMo Gym captures is unreadable"))
            yield line

    return replace(captures, lines=lines())
