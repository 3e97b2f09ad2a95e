"""Routed experts: ``[rows, layers, k]`` expert ids, kept in the narrowest type that holds them. -1 is a gap."""

import base64
import binascii
import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from rollstitch.wire import arrays
from rollstitch.wire.arrays import Array

GAP = -1
_GYM_TEXT = re.compile(r"nrlre1:(int8|int16|int32):(\d{1,9})x(\d{1,9})x(\d{1,9}):")
_WIDTHS = [(np.dtype(name), np.iinfo(name)) for name in ("u1", "i1", "<u2", "<i2", "<i4")]


@dataclass(frozen=True, slots=True, eq=False)
class Routes:
    experts: Array  # [rows, layers, k]
    text_dtype: str | None = None  # set if they came as NeMo Gym's string, so that they go back as one

    def to_wire(self) -> Array | str:
        if self.text_dtype is None:
            return self.experts
        data = self.experts.astype(np.dtype(self.text_dtype).newbyteorder("<")).tobytes()
        return f"nrlre1:{self.text_dtype}:{'x'.join(map(str, self.experts.shape))}:{base64.b64encode(data).decode()}"


def narrowed(experts: Array) -> Array:
    if experts.dtype == np.uint8 or not experts.size:
        return experts.astype(np.uint8, copy=False)
    lowest, highest = int(experts.min()), int(experts.max())
    if lowest < GAP or highest > arrays.LARGEST_ID:
        raise ValueError(f"holds {lowest if lowest < GAP else highest}; send expert ids from 0, or -1 for a gap")
    dtype = next(dtype for dtype, limits in _WIDTHS if limits.min <= lowest and highest <= limits.max)
    return experts.astype(dtype, copy=False)


def gaps_in(experts: Array) -> Array:
    """bool[rows]. A token goes to k different experts, so a row of one value is an engine's filler."""
    is_gap: Array = (experts == GAP).any(axis=(1, 2)) if experts.dtype.kind == "i" else np.zeros(len(experts), bool)
    if len(experts) and experts.shape[2] > 1:
        suspects = np.flatnonzero(experts[:, -1, 0] == experts[:, -1, 1])
        rows = experts[suspects]
        is_gap[suspects] |= (rows == rows[:, :1, :1]).all(axis=(1, 2))
    return is_gap


def read_routes(value: object) -> Routes:
    if isinstance(value, Routes):
        return value
    text_dtype = None
    if isinstance(value, str):
        header = _GYM_TEXT.match(value)
        if header is None:
            raise ValueError("is a string that does not start with nrlre1:DTYPE:ROWSxLAYERSxK:; send that, or an array")
        try:
            data = base64.b64decode(value[header.end() :], validate=True)
        except binascii.Error:
            raise ValueError("has damaged base64; send the string whole") from None
        text_dtype = header[1]
        value = {"__nd__": True, "dtype": text_dtype, "shape": [int(n) for n in header.groups()[1:]], "data": data}
    experts = arrays.integers(value, dimensions=3)
    if len(experts) and not experts.size:
        raise ValueError(f"has shape {experts.shape}; send at least one layer and one expert a row")
    return Routes(narrowed(experts), text_dtype)


RoutedExperts = Annotated[
    Routes,
    PlainValidator(read_routes),
    PlainSerializer(Routes.to_wire, Any),
    WithJsonSchema({"anyOf": [arrays.schema("integer", 3, minimum=GAP), {"type": "string", "pattern": "^nrlre1:"}]}),
]
