"""Reads trajectories straight from a reply's bytes. They are the one reply large enough for that to matter."""

from typing import Any

from msgspec.msgpack import Decoder

from rollstitch.records.replies import Batch
from rollstitch.records.trajectory import Trajectory
from rollstitch.wire import arrays


def _array(_: type, encoded: Any) -> arrays.Array:
    return arrays.decode(encoded).copy()  # trainers write to their arrays, and torch warns about read-only ones


read_trajectory = Decoder(Trajectory, dec_hook=_array).decode
read_batch = Decoder(Batch, dec_hook=_array).decode
