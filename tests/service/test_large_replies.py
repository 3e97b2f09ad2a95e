"""A reply larger than the delivery budget is streamed whole, and the server never holds it."""

import asyncio
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import msgpack
import numpy as np
import pytest

from rollstitch import Client, Gone
from rollstitch.records.requests import BatchRequest
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.routes.seals import send_batch
from rollstitch.service import delivery
from rollstitch.service.batches import seal_all
from rollstitch.service.delivery import KEPT_BYTES
from rollstitch.service.lifecycle import delete_rollout
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Key
from tests.service.in_process import push, service_on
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


async def test_a_batch_that_builds_a_tree_again_can_still_be_refused_cleanly(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "KEPT_BYTES", 2**21)  # room for the first, which takes about 1 MiB
    sent = asyncio.Queue()
    async with service_on(open_store(str(tmp_path))) as service:
        await push(service, "run", *(call("a", [1], range(100_000), rollout_id=name) for name in ("kept", "rebuilt")))
        state = SimpleNamespace(rollstitch=SimpleNamespace(service=service, settings=None))
        scope = {"type": "http", "app": SimpleNamespace(state=state), "headers": [], "query_string": b""}
        exchange = Exchange(scope, asyncio.Event().wait, sent.put)
        exchange.negotiate(None, (MSGPACK,), service.workers)
        request = BatchRequest(rollouts=[{"rollout_id": "kept"}, {"rollout_id": "rebuilt"}])
        batch = await seal_all(service, "run", request, exchange.share)
        await delete_rollout(service, Key("run", "rebuilt"))
        with pytest.raises(Gone):
            await send_batch(exchange, 2, batch.blocks())
        exchange.close()
    assert sent.empty()
