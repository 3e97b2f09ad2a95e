"""Bodies written without the project's own codec, and short ways to ask the server."""

import json

import msgpack
import numpy as np

from tests.support import call

JSON, NDJSON, MSGPACK = "application/json", "application/x-ndjson", "application/msgpack"
A, B, C = call("a", [1, 2], [3]), call("b", [1, 2, 3, 4], [5]), call("c", [1, 2, 3, 4, 5, 6], [7])


def packed_array(values, dtype):
    return {"__nd__": True, "dtype": dtype, "shape": [len(values)], "data": np.array(values, dtype).tobytes()}


def encoded(records, media_type):
    if media_type == MSGPACK:
        return b"".join(map(msgpack.packb, records))
    return (json.dumps(records) if media_type == JSON else "".join(json.dumps(r) + "\n" for r in records)).encode()


def delta(record, base_id, length):
    base = {"model_call_id": base_id, "length": length}
    return record | {"prompt_token_ids": record["prompt_token_ids"][length:], "prompt_base": base}


def chat(turns):
    """One unbroken rollout, whose turn i generates the token 5000 + i."""
    history = []
    for turn in range(turns):
        history.append(turn)
        yield call(f"c{turn}", history, [5000 + turn])
        history.append(5000 + turn)


async def send(http, body, media_type, path="/v1/captures", **headers):
    return await http.post(path, content=body, headers={"content-type": media_type, "accept": JSON} | headers)


async def push(http, *records, media_type=JSON):
    return await send(http, encoded(records, media_type), media_type)


async def get(http, path, **query):
    return await http.get(path, params=query)


async def seal(http, rollout_id="r", **body):
    return await http.post(f"/v1/rollouts/{rollout_id}/seal", json={"format": "samples"} | body)


async def retire(http, sealed):
    consumed = {name: sealed.json()[name] for name in ("rollout_id", "snapshot_id", "version")}
    return (await http.post("/v1/retire", json={"rollouts": [consumed]})).json()["retired"][0]


def outcome(reply):
    report = reply.json()
    return reply.status_code, report["accepted"], report["duplicates"], [each["code"] for each in report["rejected"]]


def problem(reply):
    assert reply.headers["content-type"] == "application/problem+json"
    return reply.status_code, reply.json()["code"]


def verdict(reply):
    """The tokens that train, or the codes that mask."""
    trajectory = reply.json()
    if trajectory["mask_sample"]:
        assert trajectory["samples"] == []
        return sorted(reason["code"] for reason in trajectory["mask_reasons"])
    return [int(t) for s in trajectory["samples"] for t in np.array(s["token_ids"])[np.array(s["loss_mask"], bool)]]
