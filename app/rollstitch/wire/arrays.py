"""The one array codec: a plain list, or ``{"__nd__": true, dtype, shape, data}`` with little-endian bytes.

Nothing is coerced. A boolean is not an id, a float is not a count, and a matrix is not a vector.
Readers raise ``ValueError`` with a message that follows the field's name.
"""

import math
import struct
from typing import Annotated, Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator, WithJsonSchema

from rollstitch.errors import shown

Array = NDArray[Any]
INT32 = np.dtype("<i4")
FLOAT32 = np.dtype("<f4")
FLOAT64 = np.dtype("<f8")
LARGEST_ID = 2**31 - 1
TOKEN_BYTES = INT32.itemsize

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _NAMES.split()}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ENCODED_KEYS = {"__nd__", "dtype", "shape", "data"}


def encode(array: Array) -> dict[str, Any]:
    name = _DTYPE_NAMES.get(array.dtype) or array.dtype.name
    if name not in _DTYPES:
        raise TypeError(f"an array of {name} has no wire form")
    data = np.ascontiguousarray(array, _DTYPES[name]).data
    return {"__nd__": True, "dtype": name, "shape": array.shape, "data": data}


def decode(value: dict[str, Any]) -> Array:
    """A read-only view of the encoded bytes."""
    if value.keys() != _ENCODED_KEYS or value["__nd__"] is not True:
        raise ValueError('is an object; send a list, or in msgpack {"__nd__": true, "dtype", "shape", "data"}')
    name, shape, data = value["dtype"], value["shape"], value["data"]
    if type(name) is not str or (dtype := _DTYPES.get(name)) is None:
        raise ValueError(f"has dtype {shown(name)}; use one of {', '.join(_DTYPES)}")
    if type(data) is not bytes:
        raise ValueError("has data that is not binary; send msgpack bin, or a plain list")
    if shape == [len(data) / dtype.itemsize] and type(shape[0]) is int:  # nearly always
        return np.frombuffer(data, dtype)
    if type(shape) is not list or len(shape) > 3 or not all(type(n) is int and 0 <= n <= LARGEST_ID for n in shape):
        raise ValueError("has a shape that is not a list of at most three sizes; send, for example, [n]")
    if (needed := math.prod(shape) * dtype.itemsize) != len(data):
        raise ValueError(f"has {len(data)} bytes of data, but {name} of shape {shape} takes {needed}; make them agree")
    return np.ndarray(shape, dtype, data)


def integers(value: object, dimensions: int = 1) -> Array:
    """Integers in whatever width they came."""
    array = _shaped(value, dimensions, "i")
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise ValueError(f"has dtype {array.dtype.name}; send integers")
    return array.astype(INT32)


def naturals(value: object) -> Array:
    """Token ids or counts, as int32."""
    array = integers(value)
    if array.size and (array[array.argmin()] < 0 or (array.dtype != INT32 and array[array.argmax()] > LARGEST_ID)):
        index = int(((array < 0) | (array.astype(np.uint64) > LARGEST_ID)).argmax())
        raise ValueError(f"holds {array[index]} at index {index}; send integers from 0 to {LARGEST_ID}")
    return array.astype(INT32, copy=False)


def floats(value: object) -> Array:
    """Floats without loss: float32 where that is exact, so that equal values have equal bytes."""
    array = _shaped(value, 1, "d")
    if array.dtype == FLOAT32:
        return array
    if array.size and array.dtype.kind != "f":
        raise ValueError(f"has dtype {array.dtype.name}; send floats")
    narrow = as_float32(array)
    return narrow if (narrow == array).all() else array.astype(FLOAT64, copy=False)


def as_float32(array: Array) -> Array:
    if array.dtype == FLOAT32:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(FLOAT32)


def without_infinity(array: Array) -> Array:
    """JSON has no -inf, so there it is the lowest float32, as engines write it."""
    if array.size and array[array.argmin()] == -math.inf:
        return np.where(array == -math.inf, np.finfo(FLOAT32).min, array)
    return array


def _shaped(value: object, dimensions: int, code: str) -> Array:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, dict):
        array = decode(value)
    elif isinstance(value, list | tuple):
        return _from_nested_lists(value, dimensions, code)
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
    else:
        raise ValueError(f"is {shown(value)}; send a list of numbers")
    if array.ndim != dimensions:
        raise ValueError(f"has shape {array.shape}; send a {dimensions}-D array")
    return array


def _from_nested_lists(values: list[Any] | tuple[Any, ...], dimensions: int, code: str) -> Array:
    shape = [len(values)]
    for _ in range(dimensions - 1):
        if not set(map(type, values)) <= {list, tuple} or len(widths := set(map(len, values))) > 1:
            raise ValueError(f"is not {dimensions} levels of equally long lists; send a {dimensions}-D array")
        shape.append(widths.pop() if widths else 0)
        rows, values = values, []
        for row in rows:
            values += row
    try:
        array = np.ndarray(shape, INT32 if code == "i" else FLOAT64, struct.pack(f"<{len(values)}{code}", *values))
    except (struct.error, OverflowError, TypeError):
        _refuse_element(values, code)
    # struct takes True for 1 and False for 0, so only those values can hide a boolean.
    suspects = ((array == 0) | (array == 1)).ravel().nonzero()[0]
    if suspects.size and not {bool, np.bool_}.isdisjoint(map(type, map(values.__getitem__, suspects.tolist()))):
        _refuse_element(values, code)
    return array


def _refuse_element(values: list[Any] | tuple[Any, ...], code: str) -> NoReturn:
    def fits(value: object) -> bool:
        try:
            struct.pack(f"<{code}", value)
        except (struct.error, OverflowError, TypeError):
            return False
        return not isinstance(value, bool | np.bool_)

    index = next(index for index, value in enumerate(values) if not fits(value))
    wanted = f"integers from 0 to {LARGEST_ID}" if code == "i" else "numbers"
    raise ValueError(f"holds {shown(values[index])} at index {index}; send a flat list of {wanted}")


def schema(kind: str, dimensions: int = 1, **bounds: float) -> dict[str, Any]:
    """The JSON Schema of an array; ``x-array`` tells the OpenAPI writer that msgpack may encode it."""
    result: dict[str, Any] = {"type": kind, **bounds}
    for _ in range(dimensions):
        result = {"type": "array", "items": result}
    return result | {"x-array": True}


def _delivered(dtype: str) -> PlainValidator:
    # A copy, because trainers write to their arrays and torch warns about read-only ones.
    return PlainValidator(lambda value: decode(value).copy() if isinstance(value, dict) else np.array(value, dtype))


ID_SCHEMA = schema("integer", minimum=0, maximum=LARGEST_ID)
TokenIds = Annotated[Array, PlainValidator(naturals), WithJsonSchema(ID_SCHEMA)]

Int32Array = Annotated[Array, _delivered("int32"), WithJsonSchema(ID_SCHEMA)]
Float32Array = Annotated[Array, _delivered("float32"), WithJsonSchema(schema("number"))]
BoolArray = Annotated[Array, _delivered("bool"), WithJsonSchema(schema("boolean"))]
RoutesArray = Annotated[Array, _delivered("int32"), WithJsonSchema(schema("integer", 3))]
