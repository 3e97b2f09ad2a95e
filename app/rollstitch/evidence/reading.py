"""Reads public records into columns, a batch at a time, so that no object is kept for a record or a call."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from itertools import chain, compress, count, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rollstitch.evidence.reasons import explain
from rollstitch.evidence.schema import LARGEST_COUNT
from rollstitch.evidence.vectors import among, counts, numbers
from rollstitch.ledger import rows
from rollstitch.records.family import family_of
from rollstitch.records.replies import PublicRecord
from rollstitch.wire.arrays import Array

StoredRows = Sequence[Sequence[Any]]
_OF_A_BREAK = itemgetter("model_call_id", "nearest_call_id", "position", "region", "cause")
_NOTHING: Mapping[str, Any] = {}
_MOST_KEYS = 200  # that are kept, to suggest one


class StoredRecord(NamedTuple):
    """A public record with its long parts as they are stored: as rows, with digests as integers."""

    rollout_id: str
    state: str
    attempt: int
    mode: str | None
    mask_codes: Sequence[str]
    facts: Mapping[str, Any]
    ending: str | None
    step: str | None
    trained: bool | None
    drop_cause: str | None
    earlier: StoredRows
    mask_reasons: StoredRows = ()
    calls: StoredRows = ()
    breaks: StoredRows = ()

    @classmethod
    def of(cls, record: PublicRecord) -> "StoredRecord":
        reasons = list(map(rows.MASK_REASON.row_of, record.mask_reasons))
        breaks = list(map(rows.BREAK.row_of, record.breaks))
        calls = [
            rows.CALL.row_with(call, prompt_digest=call.prompt_digest and int(call.prompt_digest, 16))
            for call in record.calls
        ]
        head = record.rollout_id, record.state, record.attempt, record.mode, record.mask_codes
        release, earlier = (record.step, record.trained, record.drop_cause), list(map(astuple, record.earlier_attempts))
        return cls(*head, vars(record), record.ending, *release, earlier, reasons, calls, breaks)

    @property
    def fate(self) -> str | None:
        """None if that depends on whether its run trains in steps."""
        if self.trained:
            return "trained"
        if self.mask_reasons or self.trained is False:
            return "masked" if self.mask_reasons else self.drop_cause or "masked"
        if self.step:
            return "waiting"
        return "trained" if self.state == "retired" or self.facts.get("group_id") is None else None


class Reading:
    """Rows are in the order of reading."""

    def __init__(self, gain_key: str | None, named_gains: Sequence[str]) -> None:
        self.rollouts: dict[str, list[Any]] = defaultdict(list)
        self.mask_reasons: list[tuple[Any, ...]] = []  # these three start with their rollout's row
        self.breaks: list[tuple[Any, ...]] = []
        self.earlier: list[tuple[Any, ...]] = []
        self.has_steps = False
        self.released_groups: set[str] = set()  # whoever joins one now is surplus
        self.named_gains = sorted(set(named_gains))
        self.absent_keys = {*named_gains, *filter(None, [gain_key])}  # under which no gain has been found yet
        self.numeric_keys: set[str] = set()
        self._calls: dict[str, list[Array]] = defaultdict(list)
        self._gain_key = gain_key
        self._texts: dict[str | None, str | None] = {}

    def calls(self, column: str) -> Array:
        return np.concatenate(self._calls.pop(column))

    def add(self, records: Sequence[StoredRecord]) -> None:
        ids, _, attempts, modes, _, facts, endings, steps, *_, reasons, calls, _ = zip(*records, strict=True)
        self.has_steps |= any(steps)
        self.released_groups.update(each.facts["group_id"] for each in records if each.trained is not None)
        for row, record in enumerate(records, len(self.rollouts["rollout_id"])):
            if record.mask_reasons or record.breaks or record.earlier:
                for why in map(rows.MASK_REASON.named, record.mask_reasons):
                    self.mask_reasons.append((row, why["code"], len(why["call_ids"]), explain(why["code"]).meaning))
                self.breaks += [(row, *_OF_A_BREAK(rows.BREAK.named(each))) for each in record.breaks]
                self.earlier += [(row, *each) for each in record.earlier]
        tasks, groups, metadata = ([each.get(name) for each in facts] for name in ("task_id", "group_id", "metadata"))
        manifests, indexes, keys = zip(*map(_sample, metadata), strict=True)
        columns: dict[str, Any] = {
            "rollout_id": ids,
            "scene": self._shared(list(map(scene_id, tasks, groups, ids))),
            "attempt": attempts,
            "task_id": self._shared(tasks),
            "group_id": self._shared(groups),
            "mode": self._shared(modes),
            "masked": map(bool, reasons),
            "reward": [_finite(each.get("reward")) for each in facts],
            "source_manifest": self._shared(manifests),
            "sample_index": indexes,
            "sample_key": keys,
            "fate": [record.fate for record in records],
            "cut_short": [ending not in (None, "completed") for ending in endings],
            "calls": list(map(len, calls)),
        }
        for name, cells in columns.items():
            self.rollouts[name] += cells
        self._add_calls(list(chain.from_iterable(calls)), np.repeat(numbers(columns["reward"]), columns["calls"]))

    def _add_calls(self, stored: StoredRows, rewards: Array) -> None:
        column = rows.CALL.columns(stored)
        ids, dispositions, metadata = column["model_call_id"], list(column["disposition"]), column["metadata"]
        for row in compress(count(), column["is_cancelled_side_call"]):
            dispositions[row] = "side_call"
        if self._gain_key is None:
            gains = np.where(among(dispositions, ["trained"]), rewards, np.nan)
        else:
            gains = self._gains(self._gain_key, metadata)
        arrays = {
            "to_parent": counts(_distances(ids, column["parent_call_id"])),
            "step": counts(column["step"]),
            "gain": gains,
            "generated_tokens": counts(column["generated_tokens"]),
            "prompt_digest": np.array([digest or 0 for digest in column["prompt_digest"]], np.uint64),
            "prompt_tokens": counts(column["prompt_tokens"]),
        }
        arrays |= {f"gain:{name}": self._gains(name, metadata) for name in self.named_gains}
        if self.absent_keys and len(self.numeric_keys) < _MOST_KEYS:
            keys = (key[:80] for each in filter(None, metadata) for key in each if _finite(each[key]) is not None)
            self.numeric_keys.update(islice(dict.fromkeys(keys), _MOST_KEYS))
        families = list(map(family_of, column["model"], column["weight_versions"], metadata))
        texts = {
            "model_call_id": ids,
            "disposition": dispositions,
            "family": families,
            "finish_reason": column["finish_reason"],
        }
        arrays |= {name: np.fromiter(self._shared(cells), object, len(stored)) for name, cells in texts.items()}
        for name, array in arrays.items():
            self._calls[name].append(array)

    def _gains(self, key: str, metadata: Sequence[Mapping[str, Any] | None]) -> Array:
        gains = numbers([_finite((each or _NOTHING).get(key)) for each in metadata])
        if not np.isnan(gains).all():
            self.absent_keys.discard(key)
        return gains

    def _shared(self, texts: Sequence[str | None]) -> Iterable[str | None]:
        """One object for each distinct text."""
        return map(self._texts.setdefault, texts, texts)


def scene_id(task_id: str | None, group_id: str | None = None, rollout_id: str = "") -> str:
    if task_id is not None:
        return f"task:{task_id}"
    return f"rollout:{rollout_id}" if group_id is None else f"group:{group_id}"


def _distances(ids: Sequence[str], parents: Sequence[str | None]) -> list[int]:
    """How many rows back each call's parent is; 0 for none. Parents come first, so an id's latest row is the one."""
    latest: dict[str, int] = {}
    distances = []
    for row, parent in enumerate(parents):
        distances.append(0 if parent is None else row - latest[parent])
        latest[ids[row]] = row
    return distances


def _finite(value: Any) -> float | None:
    # Adding 0.0 makes an integer a float, and -0.0 plain 0.0. A bool is not among these types.
    return value + 0.0 if type(value) in (int, float) and math.isfinite(value) else None


def _sample(metadata: Mapping[str, Any] | None) -> tuple[str | None, int | None, str | None]:
    if not metadata:
        return None, None, None
    manifest, index, key = metadata.get("source_manifest"), metadata.get("sample_index"), metadata.get("sample_key")
    return (
        manifest if isinstance(manifest, str) else None,
        index if type(index) is int and 0 <= index <= LARGEST_COUNT else None,
        key if isinstance(key, str) else None,
    )
