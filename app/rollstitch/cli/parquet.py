"""Samples as rows of one Parquet file. The schema is the same whatever a run holds, so files can be loaded together."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.records.sample import Sample, Turn
from rollstitch.records.trajectory import Trajectory
from rollstitch.wire.arrays import Array

_ROW_GROUP_BYTES = 16 * 2**20
_INT, _TEXT, _JSON = pa.int32(), pa.string(), pa.string()
_INTS, _FLOATS = pa.list_(_INT), pa.list_(pa.float32())
_ROUTES = pa.list_(pa.list_(_INTS))

_OF_TRAJECTORY = {
    "rollout_id": _TEXT,
    "attempt": _INT,
    "group_id": _TEXT,
    "task_id": _TEXT,
    "metadata": _JSON,
    "rewards": _JSON,
    "mode": _TEXT,
    "ending": _TEXT,
    "min_weight_version": pa.int64(),
    "max_weight_version": pa.int64(),
}
_TURN = {
    "model_call_id": _TEXT,
    "start": _INT,
    "end": _INT,
    "output_items": _JSON,
    "carried": pa.list_(_TEXT),
    "token_item_index": _INT,
    "model": _TEXT,
    "response_id": _TEXT,
    "finish_reason": _TEXT,
    "temperature": pa.float64(),
    "logprobs_mode": _TEXT,
    "source": _TEXT,
    "created_at": pa.float64(),
    "metadata": _JSON,
    "sampling": _JSON,
    "reward": pa.float64(),
}
_OF_SAMPLE = {
    "sample_index": _INT,
    "reward": pa.float64(),
    "rollout_trained_tokens": pa.int64(),
    "token_ids": _INTS,
    "loss_mask": pa.list_(pa.bool_()),
    "logprobs": _FLOATS,
    "teacher_logprobs": _FLOATS,
    "turns": pa.list_(pa.struct(_TURN)),
    "top_logprobs": pa.struct({"ids": _INTS, "logprobs": _FLOATS, "counts": _INTS}),
    "sampling_mask": pa.struct({"ids": _INTS, "counts": _INTS}),
    "weight_versions": pa.list_(pa.struct({"version": _TEXT, "is_integer": pa.bool_(), "start": _INT, "end": _INT})),
    "media": pa.list_(pa.struct({"offset": _INT, "length": _INT, "digest": _TEXT})),
}
_WITHOUT_ROUTES = pa.schema(_OF_TRAJECTORY | _OF_SAMPLE)
SCHEMA = _WITHOUT_ROUTES.append(pa.field("routed_experts", _ROUTES))


class SampleWriter:
    """Holds one row group at a time. The file is complete once this is closed."""

    def __init__(self, stream: IO[bytes]) -> None:
        # Statistics of token ids help no reader, and would be held until the end for every row group.
        self._file = pq.ParquetWriter(stream, SCHEMA, compression="zstd", write_statistics=["rollout_id", "reward"])
        self._held: list[pa.Table] = []
        self._held_bytes = 0

    def write(self, trajectories: Sequence[Trajectory]) -> None:
        rows = [_row(each, index, sample) for each in trajectories for index, sample in enumerate(each.samples)]
        if not rows:
            return
        routes = pa.chunked_array([_nested(row["routed_experts"]) for row in rows], _ROUTES)
        table = pa.Table.from_pylist(rows, _WITHOUT_ROUTES).append_column("routed_experts", routes)
        self._held.append(table)
        self._held_bytes += table.get_total_buffer_size()
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._write_held()

    def close(self) -> None:
        self._write_held()
        self._file.close()

    def _write_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held:
            self._file.write_table(pa.concat_tables(held))


def _row(trajectory: Trajectory, index: int, sample: Sample) -> dict[str, Any]:
    row = {name: getattr(trajectory, name) for name in _OF_TRAJECTORY} | vars(sample)
    row["sample_index"] = index
    row["metadata"], row["rewards"] = _json(trajectory.metadata), _json(trajectory.rewards)
    row["turns"] = [_turn(turn) for turn in sample.turns]
    row["weight_versions"] = [
        span | {"version": str(span["version"]), "is_integer": isinstance(span["version"], int)}
        for span in sample.weight_versions
    ]
    for name in CARRIER_FIELDS:
        row[name] = row[name] and row[name].to_wire()
    return row


def _turn(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {name: _json(getattr(turn, name)) for name in ("output_items", "metadata", "sampling")}


def _json(value: object) -> bytes | None:
    return None if value is None else orjson.dumps(value)


def _nested(routes: Array | None) -> pa.Array:
    """One row of the column. Arrow takes only flat arrays from numpy, so each dimension is wrapped around them."""
    if routes is None:
        return pa.nulls(1, _ROUTES)
    nested = pa.array(routes.astype(np.int32, copy=False).ravel())
    for size in reversed(routes.shape):
        nested = pa.ListArray.from_arrays(np.arange(0, len(nested) + 1, size, dtype=np.int32), nested)
    return nested
