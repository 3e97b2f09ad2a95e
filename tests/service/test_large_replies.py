"""A reply larger than the delivery budget is streamed whole, and the server never holds it."""

import re
import sys
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest

from rollstitch import Client
from rollstitch.service.delivery import KEPT_BYTES
from tests.service.wire import MSGPACK
from tests.support import call


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def streamed_samples(reply):
    unpacker = msgpack.Unpacker(Stream(reply.iter_bytes()), read_size=2**22)
    for _ in range(unpacker.read_map_header()):
        if unpacker.unpack() == "samples":
            yield from (unpacker.unpack() for _ in range(unpacker.read_array_header()))
        else:
            unpacker.skip()


class Stream:
    def __init__(self, chunks):
        self._chunks = chunks

    def read(self, _size):
        return next(self._chunks, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's peak memory from /proc")
def test_per_request_streams_a_thousand_turns_in_bounded_memory(start_server, tmp_path):
    server, turns, width = start_server(tmp_path), 1000, 64
    tokens = np.random.default_rng(0).integers(150_000, size=turns * width, dtype=np.int32)
    ends = range(width, len(tokens) + 1, width)
    records = [
        call(f"c{end}", [], tokens[end - 8 : end].tolist()) | {"prompt_token_ids": tokens[: end - 8]} for end in ends
    ]
    with Client(server.url) as client:
        client.push_many(records)
    before, view = peak_bytes(server), {"mode": "per_request", "format": "samples"}
    url = f"{server.url}/v1/rollouts/r/seal"
    with httpx.stream("POST", url, json=view, headers={"accept": MSGPACK}, timeout=120) as reply:
        for end, record, sample in zip(ends, records, streamed_samples(reply), strict=True):
            assert sample["token_ids"]["data"] == tokens[:end].tobytes()
            assert sample["loss_mask"]["data"] == bytes(end - 8) + b"\1" * 8
            assert (
                sample["logprobs"]["data"]
                == bytes(4 * (end - 8)) + np.float32(record["generation_log_probs"]).tobytes()
            )
    assert reply.num_bytes_downloaded > 4 * KEPT_BYTES
    assert peak_bytes(server) - before < 1.5 * KEPT_BYTES
