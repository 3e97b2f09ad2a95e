"""Turns the paths given to `push` into records, one line at a time, each with the place it came from.

Every path is checked before the first record is read: part of a rollout could pass for a shorter one.
"""

import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

from rollstitch.cli import gym
from rollstitch.cli.terminal import fail
from rollstitch.records.capture import BadRecord, read_record
from rollstitch.records.fields import is_id
from rollstitch.records.framing import LineFramer, Unreadable

STDIN = Path("-")
_GZIP_FIRST_BYTE = b"\x1f"  # JSON never starts with it
_NOT_JSON_LINES = "this is an indented JSON document; write one record a line, as `jq -c '.[]'` does for a list"


@dataclass(frozen=True, slots=True)
class Line:
    place: str  # file:line
    record: dict[str, Any]
    size: int = 0
    fault: str | None = None  # why the line itself could not be sent; `record` then stands in for it


@dataclass(frozen=True, slots=True)
class Source:
    lines: Iterator[Line]
    size: int | None  # bytes of text; unknown for a pipe


def open_sources(paths: list[Path], cleanup: ExitStack) -> list[Source]:
    sources = []
    gym_rollouts: dict[gym.Rollout, None] = {}  # an ordered set: `folder/*` names each rollout several times
    for path in paths:
        if path == STDIN:
            sources.append(_pipe("<stdin>", cast(io.BufferedReader, sys.stdin.buffer), cleanup))
        elif path.is_dir():
            if not (found := gym.rollouts_in(path)):
                fail(f"{path} holds no NeMo Gym captures (*.tokens.jsonl); name the JSON Lines files themselves")
            gym_rollouts.update(dict.fromkeys(found))
        elif not path.is_file():
            sources.append(_pipe(str(path), cleanup.enter_context(path.open("rb")), cleanup))
        elif rollout := gym.rollout_of(path):
            gym_rollouts[rollout] = None
        else:
            sources.append(_file(path))
    return sources + [_gym_rollout(rollout) for rollout in gym_rollouts]


def _file(path: Path) -> Source:
    with path.open("rb") as stream:
        if stream.read(1) != _GZIP_FIRST_BYTE:
            return Source(_lines(str(path), lambda: path.open("rb")), path.stat().st_size)
    return _gzipped(str(path), path)


def _pipe(name: str, stream: io.BufferedReader, cleanup: ExitStack) -> Source:
    if not stream.peek(1).startswith(_GZIP_FIRST_BYTE):
        return Source(_lines(name, lambda: stream), None)
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "input.gz"
    with copy.open("wb") as target:
        shutil.copyfileobj(stream, target)
    return _gzipped(name, copy)


def _gzipped(name: str, path: Path) -> Source:
    # The checksum comes last, and a flipped bit before it can decode to other, valid, token ids.
    try:
        with gzip.open(path) as stream:
            size = stream.seek(0, io.SEEK_END)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        fail(f"{name} is a damaged gzip file ({error}), so nothing was pushed; copy or compress it again")
    return Source(_lines(name, lambda: gzip.open(path)), size)


def _lines(name: str, open_stream: Callable[[], IO[bytes] | gzip.GzipFile]) -> Iterator[Line]:
    framer = LineFramer()
    # Latin-1 leaves the bytes as they are: the wrapper only numbers lines, whatever ends them.
    with io.TextIOWrapper(open_stream(), encoding="latin-1", newline="") as text:
        for number, line in enumerate(text, start=1):
            if number == 1 and line.rstrip() in ("[", "{"):
                # Every line would be rejected, and none of them would name the cause.
                yield _line(f"{name}:1", Unreadable(_NOT_JSON_LINES), 0)
                return
            for value in framer.feed(line.encode("latin-1"), last=True):
                yield _line(f"{name}:{number}", value, len(line))


def _line(place: str, value: Any, size: int) -> Line:
    if isinstance(value, dict) or not isinstance(bad := read_record(value), BadRecord):
        return Line(place, value, size)
    # The server refuses the unknown field and remembers whose record it was, which masks the rollout.
    ids = {"rollout_id": bad.rollout_id, "model_call_id": bad.model_call_id, "attempt": bad.attempt}
    kind = {} if bad.kind == "capture" else {"kind": bad.kind}
    return Line(place, {"unreadable_line": True, **kind, **ids}, size, f"{bad.detail} ({bad.code})")


def _gym_rollout(rollout: gym.Rollout) -> Source:
    captures = _file(rollout.captures) if rollout.captures.exists() else Source(iter(()), 0)

    def lines() -> Iterator[Line]:
        # Events go first, so that a push that is cut short leaves the rollout masked.
        yield from (Line(place, event) for place, event in gym.events(rollout))
        for line in captures.lines:
            if not (is_id(line.record.get("rollout_id")) and is_id(line.record.get("model_call_id"))):
                # The line does not say whose it is, but the file's name does.
                yield Line(line.place, gym.lost(rollout, "a line of its NeMo Gym captures is unreadable"))
            yield line

    return replace(captures, lines=lines())
