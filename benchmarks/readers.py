"""Times the vLLM reader against one JSON parse of the same reply: ``python -m benchmarks.readers``."""

import random
import time
from statistics import median

import orjson

from rollstitch.capture.engines import ReplyReader

PROMPT, GENERATED, VOCABULARY, REPEATS = 30_000, 400, 150_000, 100


def entry(token, chance):
    """Unlikely enough that a head of them sums to less than 1."""
    name = f"token_id:{token}"
    return {"token": name, "logprob": -4 - chance.random(), "bytes": list(name.encode())}


def bodies(k, is_stream):
    chance = random.Random(0)
    prompt, ids = (chance.choices(range(VOCABULARY), k=n) for n in (PROMPT, GENERATED))
    heads = [[entry(other, chance) for other in range(token + 1, token + 1 + k)] for token in ids]
    entries = [entry(token, chance) | {"top_logprobs": head} for token, head in zip(ids, heads, strict=True)]
    step, words = (1, "delta") if is_stream else (GENERATED, "message")
    events = []
    for at in range(0, GENERATED, step):
        choice = {"index": 0, words: {"content": "word" * step}, "logprobs": {"content": entries[at : at + step]}}
        choice |= {"token_ids": ids[at : at + step], "finish_reason": "stop" if at + step == GENERATED else None}
        events.append({"id": "chatcmpl-1", "object": "chat.completion", "model": "model", "choices": [choice]})
    events[0]["prompt_token_ids"] = prompt
    return [orjson.dumps(event) for event in events]


def times(texts, is_stream):
    started = time.thread_time()
    events = [orjson.loads(text) for text in texts]
    parsed = time.thread_time()
    reader = ReplyReader("vllm", {"messages": [{"role": "user", "content": "hi"}], "stream": is_stream})
    for event in events:
        reader.add(event)
    reader.captures("rollout", "call")
    return parsed - started, time.thread_time() - parsed


if __name__ == "__main__":
    for is_stream in (False, True):
        for k in (0, 20):
            texts = bodies(k, is_stream)
            parse, read = map(median, zip(*(times(texts, is_stream) for _ in range(REPEATS)), strict=True))
            print(
                f"stream={is_stream} top-{k}: parse {parse * 1e3:.2f} ms, read {read * 1e3:.2f} ms, {read / parse:.2f}x"
            )
