"""Reads what a NeMo Gym capture folder keeps beside its captures, so that a rollout Gym holds incomplete is masked."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstitch.wire.parsing import parse_json

_PARTS = ("jsonl", "intents", "incomplete", "state.json", "lock")


@dataclass(frozen=True, slots=True)
class RolloutFiles:
    """The files named `<rollout id>.tokens.<part>` in one folder. Any of them may be absent."""

    folder: Path
    rollout_id: str

    def part(self, name: str) -> Path:
        return self.folder / f"{self.rollout_id}.tokens.{name}"

    @property
    def captures(self) -> Path:
        return self.part("jsonl")


def rollout_of(path: Path) -> RolloutFiles | None:
    rollout_id, _, part = path.name.rpartition(".tokens.")
    return RolloutFiles(path.parent, rollout_id) if rollout_id and part in _PARTS else None


def rollouts_in(folder: Path) -> list[RolloutFiles]:
    return [rollout for path in sorted(folder.iterdir()) if (rollout := rollout_of(path))]


def lost(rollout: RolloutFiles, reason: str, call_id: str = "") -> dict[str, Any]:
    return {"kind": "lost", "rollout_id": rollout.rollout_id, "model_call_id": call_id, "reason": reason}


def events(rollout: RolloutFiles) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each event with its place."""
    marked = False
    for place, call_id in _call_ids(rollout.part("incomplete")):
        marked = True
        yield place, lost(rollout, "NeMo Gym could not capture it", call_id)
    if not marked and (fault := _fault_in_state(rollout)):
        yield str(rollout.part("state.json")), lost(rollout, fault)
    for place, call_id in _call_ids(rollout.part("intents")):
        if call_id:
            yield place, {"kind": "begin", "rollout_id": rollout.rollout_id, "model_call_id": call_id}


def _call_ids(path: Path) -> Iterator[tuple[str, str]]:
    """One id a line. A blank line in the `incomplete` file is a lost call whose id was not known."""
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            yield from ((f"{path}:{number}", line.strip()) for number, line in enumerate(lines, start=1))


def _fault_in_state(rollout: RolloutFiles) -> str | None:
    path = rollout.part("state.json")
    state = parse_json(path.read_bytes()) if path.exists() else {}
    if not isinstance(state, dict):
        return "NeMo Gym's state file is unreadable"
    if state.get("retired"):  # Gym has consumed it and deleted its captures
        return None
    if state.get("incomplete") or rollout.part("incomplete").exists():
        return "NeMo Gym marked the rollout incomplete"
    written = state.get("indexed_size")
    if isinstance(written, int) and written > (rollout.captures.stat().st_size if rollout.captures.exists() else 0):
        return "the captures file is shorter than NeMo Gym wrote it"
    return None
