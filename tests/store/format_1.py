"""What the stores in `tests/data/store-format-1*` were given, and what the server that wrote them was then asked."""

import hashlib
import json

import msgpack
import numpy as np

from tests.support import call, event

HEAD = {"ids": [2, 9], "logprobs": [-0.5, -1.5], "counts": [2]}
IMAGES = [{"offset": 0, "length": 1, "digest": "one"}, {"offset": 2, "length": 1, "digest": "two"}]
POLICY = {"model": "policy", "weight_versions": [{"version": 3, "start": 0, "end": 1}]}
TEXT = [{"type": "message", "role": "assistant", "content": "hé"}]


def chain(rollout_id):
    first = call("a", [1], [2], top_logprobs=HEAD, media=IMAGES[:1], routed_experts=[[[1, 300]]], output_items=TEXT)
    second = call("b", [1, 2, 3], [4], media=IMAGES, routed_experts=[[[2, 3]], [[4, 5]]], routed_experts_start=1)
    second |= {"generation_log_probs": [-0.1], "sampling_mask": {"ids": [4], "counts": [1]}, "metadata": {"n": 1}}
    return [record | {"rollout_id": rollout_id} for record in (event("begin", "a"), first, second)]


def fill(client):
    """One of everything that a store can hold."""
    waiting = call("b", [3], [4], rollout_id="open", prompt_base={"model_call_id": "a", "length": 2})
    troubled = [call("a", [1], [2, 3]), call("b", [1, 2, 4], [5]), call("a", [1], [6]), call("c", [1], [True])]
    client.push_many([*chain("sealed"), *chain("retired"), waiting, *troubled, event("lost", ""), event("cancel", "d")])
    _, retired, _ = client.seal_batch(
        {"rollout_id": name, "reward": 0.5, "task_id": "t"} for name in ("sealed", "retired", "r")
    )
    client.retire(retired)


def turns(rollout_id, numbers):
    """Every call's prompt is a count, which goes on through what the call before generated."""
    return [call(f"c{n:03}", range(2 * n + 1), [2 * n + 1], rollout_id=rollout_id, **POLICY) for n in numbers]


def fill_run(client):
    """A run as training leaves it, with logs long enough to be indexed and a payload that would now be in pieces."""
    experts = np.arange(12_000 * 400).astype(np.uint8).reshape(-1, 50, 8)
    for state in ("open", "sealed", "retired"):
        client.push_many(turns(f"long-{state}", range(60)))
        client.push(call("a", [5] * len(experts), [7], rollout_id=f"routed-{state}", routed_experts=experts, **POLICY))
    client.push_many([*turns("forked", range(3)), call("d", [0, 1, 9], [8], rollout_id="forked", **POLICY)])
    client.push_many(turns("gap", [0, 1]) + turns("again", [0]))
    client.open("again", attempt=1)
    client.push_many(each | {"attempt": 1} for each in turns("again", range(2)))
    client.open("empty", task_id="t")
    client.seal("forked", mode="forest", reward=0.25, task_id="t", group_id="g")
    client.seal("gap", expected_calls=3, reward=0.0, task_id="t", group_id="g")
    for kind in ("long", "routed"):
        client.seal(f"{kind}-sealed", reward=1.0, task_id=kind)
        client.retire(client.seal(f"{kind}-retired", reward=0.5, task_id=kind))


def answers(http):
    """Reads all of that run, and then goes on with it. Large arrays are given as digests."""

    def ask(method, path, body=None):
        content = b"" if body is None else msgpack.packb(body)
        headers = dict.fromkeys(["accept", "content-type"], "application/msgpack")
        reply = http.request(method, f"/v1/{path}", content=content, headers=headers)
        unpacker = msgpack.Unpacker(object_hook=_digested)
        unpacker.feed(reply.content)
        return list(unpacker) if reply.is_success else [reply.status_code]

    names = [f"{kind}-{state}" for kind in ("long", "routed") for state in ("open", "sealed", "retired")]
    parts = ("", "/captures", "/trajectory?format=samples&mode=forest", "/trajectory?format=response&mode=terminal")
    paths = [f"rollouts/{name}{part}" for name in [*names, "forked", "gap", "again", "empty"] for part in parts]
    found = {path: ask("GET", path) for path in ["runs", "rollouts", "rollouts?task_id=t&masked=false", *paths]}
    (evidence,) = ask("POST", "evidence/extract", {"cohort_label": "all", "stage": "rl", "leave_out_unsealed": True})
    found["evidence"] = json.loads(evidence)
    found["examples"] = ask("POST", "chat/rollout-examples", {})
    for name in ("long-open", "long-sealed", "long-retired"):
        found[f"pushes to {name}"] = [ask("POST", "captures", record) for record in turns(name, range(59, 62))]
    for name in ("long-open", "long-sealed", "routed-open", "again"):
        (sealed,) = ask("POST", f"rollouts/{name}/seal", {"format": "samples"})
        found[f"seal of {name}"] = {part: sealed[part] for part in ("samples", "mask_reasons", "metrics", "attempt")}
    return found


def _digested(fields):
    is_large = isinstance(data := fields.get("data"), bytes) and len(data) > 1000
    return fields | {"data": hashlib.sha256(data).hexdigest()} if is_large else fields
