"""Bad input gets a 4xx that names the record, the field and the cure. Nothing gets a 500."""

import json
import math
import random

import httpx
import msgpack
import pytest

from rollstitch.records.capture import Capture, Event
from rollstitch.records.requests import BatchRequest, CaptureQuery, Listing, Opening, Retirement, SealRequest, View
from tests.service.wire import (
    JSON,
    MSGPACK,
    NDJSON,
    A,
    B,
    C,
    delta,
    encoded,
    get,
    outcome,
    packed_array,
    push,
    seal,
    send,
    verdict,
)
from tests.support import event


def nested(depth):
    return json.loads('{"k":' * depth + "1" + "}" * depth)


ODD = [None, True, -1, 2**31, 2**64 - 1, 1e308, math.nan, "", "\0é", [], [[]], [None], {}, {"k": math.inf}, nested(300)]
ODD_IN = {
    JSON: [*ODD, 10**400, [10**400, math.nan], {"k": 10**30, "n": math.nan}, "\ud800", {"\ud800": 1}],
    MSGPACK: [
        *ODD,
        *(b"\xff", {b"\xff": 1}, {1: 1}, [{b"k": b"v"}], msgpack.ExtType(1, b""), {"k": msgpack.Timestamp(1)}),
        *(packed_array([1], "int32") | {name: odd} for name in ("dtype", "shape", "data") for odd in ([[]], 1)),
        packed_array([], "int32") | {"shape": [0, 2**31 - 1, 2**31 - 1]},
        packed_array([], "int64") | {"shape": [2**31 - 1, 2**31 - 1, 0]},
    ],
}


def document(value, media_type):
    return msgpack.packb(value) if media_type == MSGPACK else json.dumps(value).encode()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("prompt_token_ids", ids) for ids in ([], [True], [1.5], [-1], [2**31], [[1]], "1", None)),
        *(("generation_log_probs", logprobs) for logprobs in ([], [0.5], [math.nan], [-9999], [-math.inf])),
        ("top_logprobs", {"ids": [1, 2], "logprobs": [-1, -2], "counts": [1.5, 0.5]}),
        ("model_call_id", "has space"),
        ("attempt", "0"),
        ("generation_logprobs", [-1]),
    ],
)
async def test_a_bad_record_is_named_and_masks_while_its_neighbours_are_kept(http, field, value):
    reply = await push(http, A, B | {field: value}, C)
    assert outcome(reply) == (422, 2, 0, ["invalid_record"])
    place, _, fault = reply.json()["rejected"][0]["detail"].partition(": ")
    assert place.startswith("record 1 (r/")
    assert fault.startswith(field)
    assert "; " in fault
    assert verdict(await seal(http)) == ["call_refused"]


@pytest.mark.parametrize("media_type", [JSON, MSGPACK])
async def test_any_value_in_any_field_of_a_record_is_stored_or_refused(http, media_type):
    records = [
        sound | {"rollout_id": f"{model.__name__}-{field}-{number}"} | {field: odd}
        for model, sound in ((Capture, A), (Event, event("lost", "a")))
        for field in model.model_fields
        for number, odd in enumerate(ODD_IN[media_type])
    ]
    sent = NDJSON if media_type == JSON else MSGPACK
    status, accepted, duplicates, refused = outcome(await push(http, *records, media_type=sent))
    assert (status, accepted + duplicates + len(refused)) == (422, len(records))
    listed = (await get(http, "/v1/rollouts", limit=10_000)).json()["rollouts"]
    batch = await http.post("/v1/batches", json={"rollouts": [{"rollout_id": each["rollout_id"]} for each in listed]})
    assert len(batch.json()["trajectories"]) == len(listed)
    assert "unsafe_projection" not in batch.text


@pytest.mark.parametrize("media_type", [JSON, MSGPACK])
@pytest.mark.parametrize(
    ("path", "model", "body_of"),
    [
        ("/v1/rollouts/r/seal", SealRequest, lambda odd: odd),
        ("/v1/batches", BatchRequest, lambda odd: {"rollouts": []} | odd),
        ("/v1/rollouts", Opening, lambda odd: [{"rollout_id": "r"} | odd]),
        ("/v1/retire", Retirement, lambda odd: {"rollouts": [{"rollout_id": "r", "snapshot_id": "s"} | odd]}),
    ],
)
async def test_no_value_in_a_request_is_a_server_error(http, media_type, path, model, body_of):
    for odd in ODD_IN[media_type]:
        for body in (odd, body_of(dict.fromkeys(model.model_fields, odd)), body_of({"metadata": odd})):
            reply = await send(http, document(body, media_type), media_type, path)
            assert reply.status_code < 500, body


async def test_no_query_string_is_a_server_error(http, run):
    await seal(http)
    for path, model in (("", Listing), ("/r/trajectory", View), ("/r/captures", CaptureQuery)):
        for field in (*model.model_fields, "run", "%ff"):
            for text in ("", "%00%ed%a0%80", "nan", "-1e308", "9" * 5000, "1-%27", "9" * 18 + "-1"):
                reply = await http.send(
                    httpx.Request("GET", f"{http.base_url}/v1/rollouts{path}?run={run}&{field}={text}")
                )
                assert reply.status_code < 500, (path, field, text)


@pytest.mark.parametrize("media_type", [JSON, NDJSON, MSGPACK])
async def test_no_damage_to_a_body_is_a_server_error(http, media_type):
    rng, sound = random.Random(0), encoded([A, delta(B, "a", 3), event("lost", "x")], media_type)
    bodies = [b"[" * 2000, b"\x91" * 2000, b"\xdd\xff\xff\xff\xff", b"[NaN," + b"9" * 5000 + b"]", b"\x81\x90\1"]
    for at in rng.sample(range(len(sound)), 30):
        bodies += [sound[:at], sound[:at] + rng.randbytes(1) + sound[at + 1 :]]
    for body in bodies:
        assert (await send(http, body, media_type)).status_code in (200, 409, 422), body[:400]
