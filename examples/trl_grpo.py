"""GRPO with TRL on two-turn rollouts that go through a running rollstitch service.

The policy is told a name, answers, and earns 1 if it recalls the name in its second answer. Each step is on policy, so
the trainer must recompute the logprobs that the service delivers. The run fails if it does not.
"""

import argparse
import sys
import tempfile
import uuid

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from rollstitch import Client
from rollstitch.training import to_trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Max", "Luna", "Oscar", "Bella", "Milo", "Daisy"]
# Written out in the model's chat format: rendering the whole chat again could split the sampled text differently.
OPENING = "<|im_start|>user\nMy dog is called {name}. Say hello.<|im_end|>\n<|im_start|>assistant\n"
QUESTION = "\n<|im_start|>user\nWhat is my dog called?<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = {OPENING.format(name=name): name for name in NAMES}
GROUP_SIZE = 4
BATCH_SIZE = 8
TOKENS_PER_TURN = 10
TOLERANCE = 0.01


def generate(trainer: GRPOTrainer, prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    """The sampled ids and their logprobs, for each prompt."""
    tokenizer = trainer.processing_class
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    # TRL scores over the whole vocabulary at its own temperature, so sample the same way: no top-k or top-p.
    output = trainer.model.generate(
        **batch,
        do_sample=True,
        temperature=trainer.args.temperature,
        top_k=0,
        max_new_tokens=TOKENS_PER_TURN,
        use_cache=True,
        output_scores=True,
        return_dict_in_generate=True,
    )
    sampled = output.sequences[:, batch["input_ids"].shape[1] :]
    logprobs = trainer.model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    replies = []
    for ids, scores in zip(sampled.tolist(), logprobs.tolist(), strict=True):
        end = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else len(ids)
        replies.append((ids[:end], scores[:end]))
    return replies


def play_turn(
    client: Client, trainer: GRPOTrainer, call_id: str, contexts: dict[str, list[int]]
) -> dict[str, list[int]]:
    """One model call in each rollout, pushed as it was sampled. Returns the sampled ids by rollout."""
    replies = dict(zip(contexts, generate(trainer, list(contexts.values())), strict=True))
    for rollout_id, (ids, logprobs) in replies.items():
        client.push(
            {
                "rollout_id": rollout_id,
                "model_call_id": call_id,
                "prompt_token_ids": contexts[rollout_id],
                "generation_token_ids": ids,
                "generation_log_probs": logprobs,
                "temperature": trainer.args.temperature,
                "logprobs_mode": "processed",
            }
        )
    return {rollout_id: ids for rollout_id, (ids, _) in replies.items()}


def roll_out(client: Client, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
    """TRL's ``rollout_func``. Each prompt comes ``GROUP_SIZE`` times in a row, and gets one row back each time."""
    tokenizer, step = trainer.processing_class, trainer.state.global_step + 1
    rollout_ids = [f"{step}-{row}" for row in range(len(prompts))]

    contexts = dict(zip(rollout_ids, tokenizer(prompts)["input_ids"], strict=True))
    for rollout_id, greeting in play_turn(client, trainer, "greeting", contexts).items():
        closing = "" if greeting[-1] == tokenizer.eos_token_id else tokenizer.eos_token
        contexts[rollout_id] = contexts[rollout_id] + greeting + tokenizer.encode(closing + QUESTION)
    answers = play_turn(client, trainer, "answer", contexts)

    if step == 1:  # To show a masked rollout, report one reply as not captured.
        client.push({"kind": "lost", "rollout_id": rollout_ids[0], "reason": "simulated by the example"})

    trajectories = client.seal_batch(
        {
            "rollout_id": rollout_id,
            "group_id": f"{step}-group-{row // GROUP_SIZE}",
            "terminal_call_id": "answer",
            "expected_calls": 2,
            "reward": float(PROMPTS[prompts[row]] in tokenizer.decode(answers[rollout_id])),
        }
        for row, rollout_id in enumerate(rollout_ids)
    )
    batch = to_trl(trajectories, temperature=trainer.args.temperature)
    if not all(client.retire(*trajectories)):
        sys.exit(f"step {step}: a rollout changed after it was sealed; seal it again before training on it")
    print(f"step {step}\n  rewards:", *batch["reward"])
    for rollout_id, reason in zip(batch["rollout_id"], batch["left_out"], strict=True):
        if reason:
            print(f"  left out {rollout_id}: {reason}")
    return batch


def delivered_reward(reward: list[float | None], **_: object) -> list[float | None]:
    """None for a masked rollout, which TRL leaves out of its group's mean and deviation."""
    return reward


class CheckedTrainer(GRPOTrainer):
    """Reports each step, and stops before an update whose forward pass disagrees with the delivered logprobs."""

    def compute_loss(self, model, inputs, **kwargs):
        # On policy, TRL's own ratio compares a forward pass with itself, so it is 1 whatever was delivered.
        passes = []
        with model.register_forward_hook(lambda _module, _args, output: passes.append(output.log_probs.detach())):
            loss = super().compute_loss(model, inputs, **kwargs)
        delivered = inputs["sampling_per_token_logps"]
        trained = (inputs["completion_mask"] * inputs["tool_mask"]).bool()  # tool_mask is TRL's name for env_mask
        ratios = (passes[0][:, -delivered.shape[1] :] - delivered)[trained].exp()
        print(
            f"  importance ratios: min {ratios.min():.6f}, mean {ratios.mean():.6f}, max {ratios.max():.6f}"
            f" over {len(ratios)} tokens of {trained.any(dim=1).sum()} rollouts"
        )
        print("  advantages, sorted:", *(f"{advantage:.2f}" for advantage in sorted(inputs["advantages"].tolist())))
        if not ((ratios - 1).abs() <= TOLERANCE).all():
            sys.exit(f"a ratio is off 1 by more than {TOLERANCE:.0%}: sample and train with one temperature and dtype")
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="a running rollstitch service")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    set_seed(options.seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    run = f"trl-grpo-{uuid.uuid4().hex[:8]}"  # rollout ids repeat from one run to the next
    print(f"run {run} at {options.url}")

    with Client(options.url, run=run) as client, tempfile.TemporaryDirectory() as output_dir:
        trainer = CheckedTrainer(
            model=model,
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            train_dataset=Dataset.from_dict({"prompt": list(PROMPTS)}),
            rollout_func=lambda prompts, trainer: roll_out(client, prompts, trainer),
            reward_funcs=delivered_reward,
            args=GRPOConfig(
                output_dir=output_dir,
                max_steps=options.steps,
                per_device_train_batch_size=BATCH_SIZE,
                num_generations=GROUP_SIZE,
                temperature=0.9,
                learning_rate=5e-6,
                seed=options.seed,
                use_cpu=True,
                bf16=False,  # its rounding alone would move the ratios
                activation_checkpointing=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    change = (torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before).abs()
    print(f"{change.count_nonzero():,} of {len(change):,} weights changed, by up to {change.max():.1e}")
    if not change.max() > 0:
        sys.exit("no weight changed: no group had mixed rewards; try more --steps")


if __name__ == "__main__":
    main()
