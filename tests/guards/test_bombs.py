"""Small inputs that stand for huge ones. Each is refused while the server's peak of memory stays under a cap."""

import gzip
import json
import sys

import msgpack
import orjson
import pytest

from benchmarks.harness.servers import Server
from tests.service.wire import JSON, MSGPACK, NDJSON, A, encoded, packed_array, push, seal, send, verdict
from tests.support import call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
FLAGS = ["--max-body-mb", "128", "--max-record-mb", "64"]
CAP = 400e6
PUSH, SEAL = "/v1/captures", "/v1/rollouts/r/seal"


def inflating(unit, mebibytes):
    return gzip.compress(unit * (2**20 // len(unit))) * mebibytes


def list_header(length):
    return b"\xdd" + length.to_bytes(4, "big")


def with_field(name, packed):
    return b"\x83" + msgpack.packb({"rollout_id": "r", "model_call_id": "a"})[1:] + msgpack.packb(name) + packed


def unknown_fields():
    return dict.fromkeys(map(str, range(400_000)), 0)


def lying(shape):
    return msgpack.packb(A | {"routed_experts": packed_array([1], "int8") | {"shape": shape}})


GZIP_BOMBS = {
    "past the body limit": (NDJSON, b"\0", 4096, "body_too_large"),
    "one endless line": (NDJSON, b"x", 100, "record_too_large"),
    "one endless document": (JSON, b" ", 100, "record_too_large"),
    "millions of nils": (MSGPACK, b"\xc0", 100, "invalid_record"),
    "millions of bad lines": (NDJSON, b"?\n", 100, "malformed_record"),
}
BOMBS = {
    "JSON of empty lists": (PUSH, JSON, lambda: b"[" + b"[]," * 2**23 + b"[]]", "record_too_large"),
    "msgpack of empty maps": (
        *(PUSH, MSGPACK),
        lambda: with_field("output_items", list_header(2**23) + b"\x80" * 2**23),
        "record_too_large",
    ),
    "long lists that each end in the next": (
        *(PUSH, MSGPACK),
        lambda: with_field("metadata", (list_header(2**23 + 1) + b"\xe0" * 2**23) * 4 + b"\0"),
        "record_too_large",
    ),
    "headers that promise absent values": (
        *(SEAL, MSGPACK),
        lambda: list_header(3_000_000) * 1000 + bytes(3_000_000),
        "malformed_body",
    ),
    "a fault in every byte": (PUSH, MSGPACK, lambda: msgpack.packb(A | {"media": [0] * 8_000_000}), "invalid_record"),
    "a flood of unknown fields": (PUSH, JSON, lambda: orjson.dumps(A | unknown_fields()), "invalid_record"),
    "the same, further in": (PUSH, JSON, lambda: orjson.dumps(A | {"media": [unknown_fields()]}), "invalid_record"),
    "unknown fields in evidence": (
        "/v1/evidence/verify",
        JSON,
        lambda: orjson.dumps({"evidence": {"schema_version": 1, "strata": [unknown_fields()]}, "sha256": ""}),
        "invalid_evidence",
    ),
    "a shape far past its bytes": (PUSH, MSGPACK, lambda: lying([2**31 - 1] * 3), "invalid_record"),
    "a shape that overflows to its bytes": (PUSH, MSGPACK, lambda: lying([2**63 + 1, 2**63 + 1, 1]), "invalid_record"),
    "a bin that promises 4 GB": (
        PUSH,
        MSGPACK,
        lambda: with_field("media", b"\xc6\xff\xff\xff\xff"),
        "malformed_record",
    ),
    "nested JSON": (PUSH, NDJSON, lambda: b"[" * 10**6 + b"]" * 10**6, "malformed_record"),
    "nested msgpack": (PUSH, MSGPACK, lambda: with_field("metadata", b"\x91" * 10**6 + b"\0"), "malformed_record"),
    "nested metadata": (
        *(SEAL, JSON),
        lambda: json.dumps({"metadata": {"a": json.loads("[" * 100 + "]" * 100)}}).encode(),
        "invalid_request",
    ),
}


@pytest.fixture(autouse=True)
def under_the_cap(module_server):
    server = Server(module_server.url, module_server.process.pid)
    server.reset_peak_memory()
    yield
    print(f" peak: {server.peak_memory() / 1e6:.0f} MB")
    assert server.peak_memory() < CAP


def refusal(reply):
    assert reply.status_code in (413, 422)
    return reply.json()["code"]


@pytest.mark.parametrize("name", GZIP_BOMBS)
async def test_a_gzip_bomb_is_refused(guarded, name):
    media_type, unit, mebibytes, code = GZIP_BOMBS[name]
    assert refusal(await send(guarded, inflating(unit, mebibytes), media_type, **{"content-encoding": "gzip"})) == code


async def test_a_record_behind_millions_of_blank_lines_is_stored(guarded):
    body = inflating(b"\r\n \n", 32) + gzip.compress(encoded([A], NDJSON))
    assert (await send(guarded, body, NDJSON, **{"content-encoding": "gzip"})).json()["accepted"] == 1


@pytest.mark.parametrize("name", BOMBS)
async def test_a_value_bomb_is_refused(guarded, name):
    path, media_type, make, code = BOMBS[name]
    assert refusal(await send(guarded, make(), media_type, path)) == code


@pytest.mark.parametrize("mode", ["forest", "per_request"])
async def test_forks_that_expand_to_billions_of_tokens_are_refused(guarded, mode):
    base = {"model_call_id": "a", "length": 2**20 + 1}
    trunk = A | {"prompt_token_ids": packed_array(range(2**20), "int32")}
    await push(guarded, trunk, *(call(f"f{n}", [n], [7], prompt_base=base) for n in range(2000)), media_type=MSGPACK)
    assert refusal(await seal(guarded, mode=mode)) == "too_large"
    assert refusal(await guarded.get("/v1/rollouts/r/captures", params={"prompts": "full"})) == "too_large"
    assert verdict(await seal(guarded)) == ["multiple_chains"]
