"""Checks against a real vLLM that each layout refuses a rollout, or gives the logprobs that its trainer would compute.

The agent is ordinary: it asks for no logprobs, and in one rollout for no temperature.
"""

import argparse
import os
import sys
import uuid
from functools import partial

import numpy as np
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM

from rollstitch import Client, Invalid, training

TOLERANCE = 1e-3
TRAINER_TEMPERATURES = (0.6, 0.7, 1.0)


def masked(holder: dict, logprobs: str, mask: str) -> np.ndarray:
    return np.asarray(holder[logprobs])[np.asarray(holder[mask], bool)]


def of_nemo_rl(rows: list) -> np.ndarray:
    return np.concatenate([item.get("generation_log_probs", []) for item in rows[0]["response"]["output"]])


def packed_batch(trajectories: list, temperature: float) -> training.PackedBatch:
    return training.packed_batches(trajectories, 2048, temperature=temperature)[0]


# From each layout of one rollout to the logprobs of its trained tokens.
LAYOUTS = {
    partial(training.to_verl, baseline="none"): lambda rows: masked(rows[0], "response_logprobs", "response_mask"),
    partial(training.to_slime, baseline="none"): lambda rows: masked(rows[0], "rollout_log_probs", "loss_mask"),
    training.to_trl: lambda columns: masked(columns, "logprobs", "env_mask"),
    training.to_prime_rl: lambda rows: masked(rows[0], "logprobs", "mask"),
    training.to_tinker: lambda rows: masked(rows[0]["loss_fn_inputs"], "logprobs", "advantages"),
    training.to_nemo_rl: of_nemo_rl,
    training.padded_batch: lambda batch: batch.logprobs[batch.loss_mask],
    packed_batch: lambda batch: batch.logprobs[batch.loss_mask],
}


def rollout(client: Client, engine_url: str, model: str, temperature: float | None):
    rollout_id, key = uuid.uuid4().hex, os.environ.get("OPENAI_API_KEY", "unused")
    sampling = {"max_tokens": 32} | ({} if temperature is None else {"temperature": temperature})
    with OpenAI(base_url=client.base_url(engine_url, rollout_id), api_key=key) as agent:
        agent.chat.completions.create(model=model, messages=[{"role": "user", "content": "Tell a story."}], **sampling)
    (trajectory,) = client.seal_batch([{"rollout_id": rollout_id, "reward": 1.0, "group_id": rollout_id}])
    trajectory.advantage = 1.0
    return trajectory


def check(model, trajectory) -> tuple[list[float], int]:
    """Each accepted layout's largest difference from teacher-forcing, and how many refused."""
    (sample,), differences, refusals = trajectory.samples, [], 0
    ids = torch.tensor(sample.token_ids.tolist())
    with torch.no_grad():
        logits = model(ids[None]).logits[0, :-1]
    for layout, logprobs_of in LAYOUTS.items():
        for temperature in TRAINER_TEMPERATURES:
            try:
                rows = layout([trajectory], temperature=temperature)
            except Invalid as refusal:
                if refusal.code not in ("invalid_temperature", "invalid_logprobs"):
                    raise
                refusals += 1
                continue
            # prime-rl scores each token at the temperature that its row states.
            scored_at = rows[0]["temperatures"][-1] if layout is training.to_prime_rl else temperature
            forced = (logits / scored_at).log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()
            differences.append(float(np.abs(logprobs_of(rows) - forced[sample.loss_mask[1:]]).max()))
    return differences, refusals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", metavar="ENGINE_URL", help="a vLLM with the middleware, or a proxy")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="the rollstitch service")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    model, worst = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32), []
    with Client(flags.url, run="live-logprobs") as client:
        for engine_url in flags.engines:
            for asked in (0.6, 1.0, None):
                trajectory = rollout(client, engine_url, flags.model, asked)
                (turn,), (differences, refusals) = trajectory.samples[0].turns, check(model, trajectory)
                worst += differences
                within = f" within {max(differences):.0e}" if differences else ""
                print(
                    f"{engine_url} asked {asked!s:4}: {turn.logprobs_mode} at {turn.temperature}, "
                    f"{refusals} refused, {len(differences)} accepted{within}"
                )
    sys.exit(0 if worst and all(difference < TOLERANCE for difference in worst) else 1)


if __name__ == "__main__":
    main()
