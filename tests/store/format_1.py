"""What the stores in `tests/data/store-format-1.*` were given: one of everything that a store can hold."""

from tests.support import call, event

HEAD = {"ids": [2, 9], "logprobs": [-0.5, -1.5], "counts": [2]}
IMAGES = [{"offset": 0, "length": 1, "digest": "one"}, {"offset": 2, "length": 1, "digest": "two"}]
TEXT = [{"type": "message", "role": "assistant", "content": "hé"}]


def chain(rollout_id):
    first = call("a", [1], [2], top_logprobs=HEAD, media=IMAGES[:1], routed_experts=[[[1, 300]]], output_items=TEXT)
    second = call("b", [1, 2, 3], [4], media=IMAGES, routed_experts=[[[2, 3]], [[4, 5]]], routed_experts_start=1)
    second |= {"generation_log_probs": [-0.1], "sampling_mask": {"ids": [4], "counts": [1]}, "metadata": {"n": 1}}
    return [record | {"rollout_id": rollout_id} for record in (event("begin", "a"), first, second)]


def fill(client):
    waiting = call("b", [3], [4], rollout_id="open", prompt_base={"model_call_id": "a", "length": 2})
    troubled = [call("a", [1], [2, 3]), call("b", [1, 2, 4], [5]), call("a", [1], [6]), call("c", [1], [True])]
    client.push_many([*chain("sealed"), *chain("retired"), waiting, *troubled, event("lost", ""), event("cancel", "d")])
    _, retired, _ = client.seal_batch(
        {"rollout_id": name, "reward": 0.5, "task_id": "t"} for name in ("sealed", "retired", "r")
    )
    client.retire(retired)
