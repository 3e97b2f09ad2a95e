"""A three-turn chat with a llama.cpp server. Its replies are pushed as they came, and sealed into one sample."""

import argparse
import sys
import uuid

import httpx

from rollstitch import Client, Rejected

QUESTIONS = ["What is the capital of France?", "And of Italy?", "Which of the two is further north?"]
SAMPLING = {"n_predict": 48, "temperature": 0.7, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
EXACT_TOKENS = {"return_tokens": True, "n_probs": 5}


def post(engine: httpx.Client, path: str, body: dict) -> dict:
    return engine.post(path, json=body).raise_for_status().json()


def render(engine: httpx.Client, messages: list[dict]) -> str:
    return post(engine, "/apply-template", {"messages": messages})["prompt"]


def chat(engine: httpx.Client, client: Client, rollout_id: str, seed: int) -> tuple[list[int], list[dict]]:
    """Returns every id of the chat, and the engine's entry for each that it sampled."""
    messages, ids, entries = [], [], []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        # Only new text is tokenized: sampled text, tokenized again, can split differently and break the chain.
        text = render(engine, messages)
        if ids:
            seen = post(engine, "/detokenize", {"tokens": ids})["content"]
            if not text.startswith(seen):
                sys.exit("this model's chat template does not repeat the earlier turns as they were; use a ChatML one")
            text = text.removeprefix(seen)
        ids = ids + post(engine, "/tokenize", {"content": text, "add_special": not ids})["tokens"]

        request = {"prompt": ids, "seed": seed + turn} | SAMPLING | EXACT_TOKENS
        reply = post(engine, "/completion", request)
        client.push_completion(rollout_id, "llama.cpp", request, reply)

        ids = ids + reply["tokens"]
        entries += reply["completion_probabilities"]
        messages.append({"role": "assistant", "content": reply["content"]})
        print(f"> {question}\n{reply['content']!r}")
    return ids, entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="http://127.0.0.1:8080", help="the llama.cpp server")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="the rollstitch service")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    rollout_id = f"llama-{uuid.uuid4().hex[:8]}"
    with httpx.Client(base_url=arguments.engine, timeout=300) as engine, Client(arguments.url) as client:
        try:
            ids, entries = chat(engine, client, rollout_id, arguments.seed)
        except httpx.HTTPError as error:
            sys.exit(f"llama.cpp failed ({error}); is llama-server running at {arguments.engine}?")
        except Rejected as refusal:
            sys.exit(f"refused, and the rollout is masked: {refusal.detail}")
        trajectory = client.seal(rollout_id, reward=1.0)

    if trajectory.mask_sample:
        sys.exit(f"masked: {trajectory.mask_reasons[0].detail}")
    (sample,) = trajectory.samples
    trained = zip(sample.token_ids[sample.loss_mask].tolist(), sample.logprobs[sample.loss_mask].tolist(), strict=True)
    if sample.token_ids.tolist() != ids or list(trained) != [(entry["id"], entry["logprob"]) for entry in entries]:
        sys.exit("the sample differs from what the engine reported")
    print(f"sealed {len(sample.turns)} turns into {len(ids)} tokens, of which {len(entries)} train")
    print("every id and logprob is the engine's")


if __name__ == "__main__":
    main()
