"""Hypothesis on the array codec and the stream readers: a value or a refusal, soon, wherever the stream is cut."""

import argparse
import faulthandler
import json
import math
import time
from contextlib import suppress
from itertools import count, pairwise

import msgpack
import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from rollstitch.errors import Invalid
from rollstitch.ledger.arrival import arrival_of
from rollstitch.ledger.log import Payload
from rollstitch.records.capture import Capture, read_record
from rollstitch.records.experts import read_routes
from rollstitch.wire import arrays, encoding
from rollstitch.wire.framing import framer_for
from rollstitch.wire.parsing import Unreadable, parse_document

EXAMPLES_A_ROUND = 100
HUNG_SECONDS = 60
DTYPES = ["bool", "int8", "int32", "int64", "uint8", "uint64", "float16", "float32", "float64"]
RECORD = {
    "rollout_id": "r",
    "model_call_id": "a",
    "prompt_token_ids": [1],
    "generation_token_ids": [2],
    "generation_log_probs": [-0.5],
    "top_logprobs": {"ids": [2], "logprobs": [-0.5], "counts": [1]},
    "routed_experts": [[[0, 1]]],
}

bounded = settings(max_examples=EXAMPLES_A_ROUND, deadline=2000, suppress_health_check=list(HealthCheck))
sizes = st.integers(0, 3) | st.sampled_from([-1, 2**31 - 1, 2**31, 2**64 - 1])
scalars = st.none() | st.booleans() | sizes | st.floats() | st.text(max_size=4) | st.binary(max_size=4)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner), max_leaves=6
)


@st.composite
def encoded_arrays(draw: st.DrawFn) -> dict[str, object]:
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(sizes, max_size=4))
    length = min(abs(math.prod(shape)) * np.dtype(dtype).itemsize, 256)
    honest = {"__nd__": True, "dtype": dtype, "shape": shape, "data": draw(st.binary(min_size=length, max_size=length))}
    return honest | draw(st.dictionaries(st.sampled_from(list(honest)), values, max_size=1))


fields = st.sampled_from([*Capture.model_fields, "kind"])
carriers = st.dictionaries(st.sampled_from(["ids", "logprobs", "counts"]), encoded_arrays(), max_size=1)
records = st.dictionaries(fields, values | encoded_arrays() | carriers.map(RECORD["top_logprobs"].__or__), max_size=2)


@st.composite
def damaged_streams(draw: st.DrawFn) -> tuple[str, bytes]:
    media_type = draw(st.sampled_from([encoding.MSGPACK, encoding.NDJSON, encoding.JSON]))
    sent = [RECORD | changes for changes in draw(st.lists(records, max_size=3))]
    if media_type == encoding.MSGPACK:
        data = msgpack.packb(sent) if draw(st.booleans()) else b"".join(map(msgpack.packb, sent))
    else:
        lines = [json.dumps(each, default=repr) for each in (sent if media_type == encoding.NDJSON else [sent])]
        data = draw(st.sampled_from(["\n", "\r\n", "\r", "\n \n"])).join(lines).encode()
    for at, removed, added in draw(st.lists(st.tuples(st.integers(0, len(data)), sizes, st.binary()), max_size=2)):
        data = data[:at] + added + data[at + removed :]
    return media_type, data


@bounded
@given(encoded_arrays() | values)
def an_array_is_refused_or_survives_a_round_trip(value: object) -> None:
    for read in (arrays.naturals, arrays.floats, lambda value: read_routes(value).experts):
        try:
            array = read(value)
        except ValueError:
            continue
        assert np.array_equal(read(msgpack.unpackb(encoding.pack(array))), array, equal_nan=True)


@bounded
@given(damaged_streams(), st.lists(st.integers(0, 600), max_size=4), st.sampled_from([100, 2**20]))
def a_stream_reads_the_same_wherever_it_is_cut(stream: tuple[str, bytes], cuts: list[int], largest: int) -> None:
    media_type, data = stream
    whole, framer = framer_for(media_type, largest).feed(data, last=True), framer_for(media_type, largest)
    pieces = [value for start, end in pairwise([0, *sorted(cuts), None]) for value in framer.feed(data[start:end])]
    pieces += framer.feed(b"", last=True)
    if len(data) < largest:
        assert _readable(pieces) == _readable(whole)
    for record in map(read_record, whole + pieces):
        if isinstance(record, Capture):
            Payload.read(b"".join(arrival_of(record).payload))
    with suppress(Invalid):
        parse_document(data, media_type)


def _readable(found: list[object]) -> list[str | None]:
    return [None if isinstance(value, Unreadable) else repr(value) for value in found]


def _search(seconds: float, first_seed: int) -> None:
    deadline = time.monotonic() + seconds
    for rounds in count(1):
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        for check in (an_array_is_refused_or_survives_a_round_trip, a_stream_reads_the_same_wherever_it_is_cut):
            seed(first_seed + rounds)(check)()
        if time.monotonic() > deadline:
            print(f"no fault in {rounds * EXAMPLES_A_ROUND:,} arrays and as many streams")
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="default: 60")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    flags = parser.parse_args()
    _search(flags.seconds, flags.seed)
