"""Drives Gym's own capture path as its model server does. Importing this skips the test module if Gym is absent."""

import pytest

from tests.support import call

gym = pytest.importorskip("nemo_gym.token_id_capture", reason="needs NeMo Gym; .ci/run gym installs it")


def entry(call_id, prompt, generation, **fields):
    return gym.TokenEntry(**call(call_id, prompt, generation, **fields))


async def serve(sink, store, rollout_id, call_id, request, response, delta_records):
    """One model call. Returns Gym's decision about its parent."""
    context = gym.CaptureContext(
        rollout_id=rollout_id, model_call_id=call_id, token_sink=sink, lineage_store=store, delta_records=delta_records
    )
    token = gym.set_token_sink(context)
    try:
        await gym.resolve_parent(request)
        await gym.register_call_intent()
        await gym.capture_tokens(response, request)
    finally:
        gym.reset_token_sink(token)
    return context.parent_resolution


class Chat:
    """One conversation of rollout ``r``. Its calls are c0, c1 and so on."""

    def __init__(self, first_token=1, delta_records=False):
        self.items, self.tokens, self.turns = [], [], 0
        self._first_token, self._delta_records = first_token, delta_records

    @property
    def next_request(self):
        return [*self.items, {"role": "user", "content": f"question {self.turns}"}]

    async def turn(self, sink, store):
        request, prompt = self.next_request, [*self.tokens, *[self._first_token + self.turns] * 8]
        generation = [1000 + self.turns, 2]
        text = [{"type": "output_text", "text": f"answer {self.turns}"}]
        reply = {"type": "message", "role": "assistant", "content": text}
        arrays = {"prompt_token_ids": prompt, "generation_token_ids": generation, "generation_log_probs": [-0.1, -0.2]}
        response = {"id": f"resp-{self.turns}", "output": [reply | arrays]}
        resolution = await serve(sink, store, "r", f"c{self.turns}", request, response, self._delta_records)
        self.items, self.tokens, self.turns = [*request, reply], prompt + generation, self.turns + 1
        return resolution


def assert_same_tokens(built, trajectory):
    """Gym's rebuilt response against our sample: the ids, which of them train, and their logprobs."""
    assert not built["mask_sample"]
    (sample,) = trajectory.samples
    items = [item for item in built["rebuilt_response"]["output"] if item.get("generation_token_ids")]
    assert items[-1]["prompt_token_ids"] + items[-1]["generation_token_ids"] == sample.token_ids.tolist()
    positions = [len(item["prompt_token_ids"]) + n for item in items for n in range(len(item["generation_token_ids"]))]
    assert positions == sample.loss_mask.nonzero()[0].tolist()
    logprobs = [logprob for item in items for logprob in item["generation_log_probs"]]
    assert logprobs == pytest.approx(sample.logprobs[sample.loss_mask].tolist(), rel=1e-7)
