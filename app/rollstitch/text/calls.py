"""One call as a person reads it: the end of its prompt, then each generated token with its logprob and head."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from rollstitch.records.carrier import Carrier
from rollstitch.records.replies import Alternative, CallText, ShownToken
from rollstitch.text.breaks import PART_OF_A_CHARACTER
from rollstitch.wire.arrays import without_infinity

MOST_CONTEXT, MOST_GENERATED, MOST_ALTERNATIVES = 2048, 8192, 20
_LONGEST_CHARACTER = 4  # tokens
Decode = Callable[[list[int]], str]


def call_text(record: dict[str, Any], start: int, decode: Decode | None) -> CallText:
    """``record`` is a stored capture, and its prompt is shown from ``start``. With no tokenizer, ids are shown."""
    decode = decode or _as_numbers
    # A delta's prompt already starts where its base ends.
    context = record["prompt_token_ids"][0 if record.get("prompt_is_delta") or "prompt_base" in record else start :]
    shown, generation = context[-MOST_CONTEXT:].tolist(), record["generation_token_ids"][:MOST_GENERATED].tolist()
    logprobs = record["generation_log_probs"].tolist()
    heads = _heads(record.get("top_logprobs"), decode)
    tokens = [
        ShownToken(token, text, logprob, next(heads, []))
        for token, text, logprob in zip(generation, _pieces(shown[-1:], generation, decode), logprobs, strict=False)
    ]
    return CallText(decode(shown), len(context) - len(shown), tokens, len(logprobs) - len(tokens))


def _as_numbers(ids: list[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _pieces(before: list[int], ids: list[int], decode: Decode) -> Iterator[str]:
    """Each token's text, decoded behind its neighbour. A character that spans tokens goes to the last of them."""
    pending: list[int] = []
    for token in ids:
        pending.append(token)
        text = decode(before + pending).removeprefix(decode(before))
        if text.endswith(PART_OF_A_CHARACTER) and len(pending) < _LONGEST_CHARACTER:
            yield ""
        else:
            yield text
            before, pending = pending, []


def _heads(stored: dict[str, Any] | None, decode: Decode) -> Iterator[list[Alternative]]:
    if stored is None:
        return
    text_of = cache(lambda token: decode([token]))
    offsets, logprobs = Carrier(**stored).offsets.tolist(), without_infinity(stored["logprobs"])
    for start, end in pairwise(offsets):
        best = start + (-logprobs[start:end]).argsort(kind="stable")[:MOST_ALTERNATIVES]
        rows = zip(stored["ids"][best].tolist(), logprobs[best].tolist(), strict=True)
        yield [Alternative(token, text_of(token), logprob) for token, logprob in rows]
