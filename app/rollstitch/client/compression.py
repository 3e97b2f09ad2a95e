"""Leaves out of each capture what the server has had before: the prompt's known prefix, and its routed experts.

Each delta asks the server to refuse it unless its base is there, so a memory that is wrong does no harm. And the
refusal shows that a call has vanished, so a rollout is forgotten only at its end, or for lack of room.
A record that looks invalid is sent as it is, because the server must see it to mask its rollout.
"""

import operator
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from cachetools import LRUCache
from msgspec import Struct

from rollstitch.client.lock import LOCK
from rollstitch.ledger.tree import Segment, TokenTree, digest_text
from rollstitch.records.experts import Routes, gaps_in, narrowed
from rollstitch.records.media import Span, shared_length, sorted_spans
from rollstitch.wire import arrays
from rollstitch.wire.arrays import INT32, TOKEN_BYTES, Array

_ROUTE_FIELDS = ("routed_experts", "routed_experts_start")


@dataclass(slots=True)
class _Routed:
    """How many leading rows of routes the server has for a call's sequence, and what they were computed from."""

    rows: int
    model: object  # its name, and the shape of its rows
    media: list[Span]


@dataclass(slots=True)
class _Sent:
    """Of one attempt."""

    tree: TokenTree = field(default_factory=TokenTree)
    prompt_lengths: dict[str, int] = field(default_factory=dict)
    routed: dict[str, _Routed | None] = field(default_factory=dict)
    landmark: Any = None  # of the last reply that went by `push_completion`


class Omitted(Struct):
    """What makes a delta whole again, without another look at a record that its owner may have changed."""

    segment: Segment
    length: int
    routes: dict[str, Any]  # the fields as given; too large to copy at every call
    prompt_lengths: dict[str, int]  # of the rollout's calls

    def last_generator(self) -> str | None:
        """The last call that generated any of these tokens."""
        segment, length = self.segment, self.length
        while length:
            segment = segment.holding(length)
            place = bisect_left(segment.ends, length)
            if self.prompt_lengths[segment.owners[place]] < length:
                return segment.owners[place]
            length = segment.ends[place - 1] if place else segment.start
        return None

    def restored(self, sent: bytes) -> dict[str, Any]:
        fields = msgpack.unpackb(sent)
        record = {name: value for name, value in fields.items() if name not in ("prompt_base", *_ROUTE_FIELDS)}
        prefix = np.frombuffer(self.segment.read(0, self.length), INT32)
        record["prompt_token_ids"] = np.concatenate([prefix, arrays.decode(record["prompt_token_ids"])])
        return record | self.routes


class Compressor:
    """Any thread may use it."""

    def __init__(self, memory_bytes: int) -> None:
        def size(attempts: dict[int, _Sent]) -> int:
            return min(sum([sent.tree.memory for sent in attempts.values()]), memory_bytes)

        self._rollouts: LRUCache[str, dict[int, _Sent]] = LRUCache(memory_bytes, size)

    def forget(self, rollout_id: str) -> None:
        with LOCK:
            self._rollouts.pop(rollout_id, None)

    def forget_all(self) -> None:
        with LOCK:
            self._rollouts.clear()

    def landmark(self, rollout_id: str, attempt: int) -> Any:
        with LOCK:
            sent = self._rollouts.get(rollout_id, {}).get(attempt)
            return sent and sent.landmark

    def set_landmark(self, rollout_id: str, attempt: int, landmark: Any) -> None:
        with LOCK:
            attempts = self._rollouts.get(rollout_id, {})
            attempts.setdefault(attempt, _Sent()).landmark = landmark
            self._rollouts[rollout_id] = attempts

    def compress(self, record: dict[str, Any]) -> tuple[dict[str, Any], Omitted | None]:
        if "kind" in record or record.get("prompt_base") is not None or record.get("prompt_is_delta"):
            return record, None
        try:
            rollout_id, call_id = record["rollout_id"], record["model_call_id"]
            attempt = operator.index(record.get("attempt", 0))
            prompt = _as_int32(record["prompt_token_ids"])
            generation = _as_int32(record["generation_token_ids"])
            logprobs = arrays.floats(record["generation_log_probs"])
        except (KeyError, ValueError, TypeError):
            return record, None
        if not (len(prompt) and isinstance(rollout_id, str) and isinstance(call_id, str)):
            return record, None

        record = record | {"generation_token_ids": generation, "generation_log_probs": logprobs}
        tokens, omitted, base = prompt.data.cast("B"), None, None
        with LOCK:
            attempts = self._rollouts.get(rollout_id, {})
            sent = attempts.get(attempt) or attempts.setdefault(attempt, _Sent())
            segment, known = sent.tree.follow(sent.tree.root, 0, tokens)
            if known:
                owner, digest = segment.owner(known), digest_text(segment.digest(known))
                record["prompt_base"] = {"model_call_id": owner, "length": known, "digest": digest, "must_exist": True}
                routes = {name: record[name] for name in _ROUTE_FIELDS if name in record}
                omitted, base = Omitted(segment, known, routes, sent.prompt_lengths), sent.routed.get(owner)
            sent.prompt_lengths[call_id] = len(prompt)
            sent.routed.pop(call_id, None)
            sent.tree.insert(segment, known, b"".join([tokens[known * TOKEN_BYTES :], generation.data]), call_id)
            self._rollouts[rollout_id] = attempts
        record["prompt_token_ids"] = prompt[known:]
        # NeMo Gym wants its entries back exactly as it put them.
        if record.get("routed_experts") is not None and "schema_version" not in record:
            sent.routed[call_id] = _trim_routes(record, base, known, len(prompt))
        return record, omitted


def _as_int32(value: object) -> Array:
    # The server checks the range of what is sent. Here only a narrowing cast needs it.
    ids = arrays.integers(value)
    return np.ascontiguousarray(ids if ids.dtype == INT32 else arrays.naturals(ids))


def _trim_routes(record: dict[str, Any], base: _Routed | None, known: int, prompt_length: int) -> _Routed | None:
    """Drops the rows that the server has through ``base``, and returns what it will have through this call."""
    try:
        start, given = operator.index(record.get("routed_experts_start") or 0), record["routed_experts"]
        is_parsed_array = isinstance(given, Routes) and given.text_dtype is None
        experts = given.experts if is_parsed_array else arrays.integers(given, dimensions=3)
        model, media = (record.get("model"), experts.shape[1:]), sorted_spans(record.get("media"))
        # The server vouches for the base's first `known` tokens only. If the id was used again, those may be all.
        covered = min(base.rows, shared_length(base.media, media, known - 1)) if base and base.model == model else 0
        first = max(start, min(covered, prompt_length - 1))  # the rows that produced its tokens must be its own
        experts = narrowed(experts[first - start :])
    except (ValueError, TypeError, KeyError):
        return None
    if start < 0 or not len(experts):
        return None
    if first > start:
        record["routed_experts_start"] = first
    record["routed_experts"] = experts
    if first <= covered:
        gaps = gaps_in(experts).nonzero()[0].tolist()
        covered = min(prompt_length + len(record["generation_token_ids"]) - 1, first + min(gaps, default=len(experts)))
    return _Routed(covered, model, media)
