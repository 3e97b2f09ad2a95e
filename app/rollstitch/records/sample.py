"""One sequence that trains, of T tokens: whole, or as a branch of a tree that holds the tokens before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np

from rollstitch.records.carrier import CARRIER_FIELDS, Carrier
from rollstitch.records.experts import narrowed
from rollstitch.wire.arrays import Array, BoolArray, Float32Array, Int32Array, RoutesArray


@dataclass
class Turn:
    """A call that trains in a sample. Its generated tokens are ``start:end``."""

    model_call_id: str
    """The call."""
    start: int
    """The position of its first generated token in the sample."""
    end: int
    """One past its last."""
    output_items: list[Any]
    """Its reply, as it was captured."""
    carried: list[Any]
    """Which it has of `top_logprobs`, `sampling_mask`, `routed_experts` and `teacher_logprobs`."""
    token_item_index: int | None = None
    """Which of `output_items` carries the tokens, if its capture says."""
    model: str | None = None
    """The model that was sampled."""
    response_id: str | None = None
    """The id of the engine's reply."""
    finish_reason: str | None = None
    """Why the engine stopped."""
    temperature: float | None = None
    """The one that the engine applied."""
    logprobs_mode: str | None = None
    """`raw`, `processed` or `constrained`, as in its capture."""
    source: str | None = None
    """The engine or server that sent it."""
    created_at: float | None = None
    """When the call finished, in epoch seconds."""
    metadata: Any = None
    """Its capture's."""
    sampling: Any = None
    """Its capture's: the other settings that the engine applied."""
    reward: float | None = None
    """This call's own, from an annotation."""


@dataclass(eq=False)
class Sample:
    rollout_id: str
    """The rollout that it comes from."""
    reward: float | None
    """That rollout's."""
    rollout_trained_tokens: int
    """The tokens that train in all of the rollout's samples, to weigh by rollout."""
    token_ids: Int32Array
    """`[T]`: prompts and replies, end to end. In a branch, this and every other array begins at position `start`."""
    loss_mask: BoolArray
    """`[T]`: true where the model sampled the token and it trains in this sample."""
    logprobs: Float32Array
    """`[T]`: entry i is the logprob of token i, not shifted. 0 where the mask is off."""
    turns: list[Turn]
    """The calls that train here, in order."""
    top_logprobs: Carrier | None = None
    """Its `counts` is `[T]`, and 0 at context and uncaptured positions. Null if no call had any."""
    sampling_mask: Carrier | None = None
    """The ids that the sampler could have drawn, aligned like `top_logprobs`."""
    routed_experts: RoutesArray | None = None
    """`[T-1, layers, k]`: the experts of each token but the last. Null if there is a gap."""
    weight_versions: list[dict[str, Any]] = field(default_factory=list)
    """Spans `{version, start, end}` of the turns' tokens, in the sample's positions."""
    media: list[dict[str, Any]] = field(default_factory=list)
    """Spans `{offset, length, digest}`, in the sample's positions."""
    teacher_logprobs: Float32Array | None = None
    """`[T]`, aligned like `logprobs`. Null unless every turn is annotated with them."""


@dataclass(eq=False)
class Branch(Sample):
    """A sample without what an earlier one has: entry i of each array is about position ``start + i``.

    Turns and spans keep the whole sample's positions. Its first token never trains.
    """

    parent: int | None = None
    """The index of the earlier branch whose sample has the first `start` tokens, and their routed experts."""
    start: int = 0
    """How many of the sample's first positions the arrays leave out."""
    shared_media: int = 0
    """How many of the first spans of the parent's sample come before those in `media`."""

    @property
    def length(self) -> int:
        """Of the whole sample."""
        return self.start + len(self.token_ids)


_sample_fields_of = attrgetter(*Sample.__dataclass_fields__)


def holders(tree: Sequence[Branch], index: int | None, start: int, stop: int) -> list[tuple[Branch, slice]]:
    """Where positions ``start`` to ``stop`` of one sample lie, in order."""
    found = []
    while index is not None and stop > start:
        branch = tree[index]
        if branch.start < stop:
            first = max(start, branch.start)
            found.append((branch, slice(first - branch.start, stop - branch.start)))
            stop = first
        index = branch.parent
    return found[::-1]


def along(tree: Sequence[Branch], index: int | None, name: str, start: int, stop: int) -> list[Array]:
    """Those positions of the sample's ``token_ids`` or ``routed_experts``, in pieces."""
    return [getattr(branch, name)[part] for branch, part in holders(tree, index, start, stop)]


def whole_media(tree: Sequence[Branch]) -> list[list[dict[str, Any]]]:
    """Each sample's."""
    media: list[list[dict[str, Any]]] = []
    for branch in tree:
        media.append(
            branch.media if branch.parent is None else media[branch.parent][: branch.shared_media] + branch.media
        )
    return media


def samples_of(tree: Sequence[Branch]) -> Iterator[Sample]:
    """One at a time. A branch that starts at 0 gives its own arrays, not copies."""
    previous = None
    for index, (branch, media) in enumerate(zip(tree, whole_media(tree), strict=True)):
        sample = Sample(*_sample_fields_of(branch))
        sample.media = media
        if branch.start:
            _fill_in_front(sample, tree, branch, previous if branch.parent == index - 1 else None)
        yield (previous := sample)


def _fill_in_front(sample: Sample, tree: Sequence[Branch], branch: Branch, parent: Sample | None) -> None:
    """``parent`` is the parent's sample, if it is at hand. That spares a long chain the climb to its root."""

    def inherited(name: str) -> Array:
        front = [getattr(parent, name)[: branch.start]] if parent else along(tree, branch.parent, name, 0, branch.start)
        return np.concatenate([*front, getattr(branch, name)])

    def padded(values: Array) -> Array:
        whole = np.zeros(branch.length, values.dtype)
        whole[branch.start :] = values
        return whole

    sample.token_ids = inherited("token_ids")
    sample.loss_mask, sample.logprobs = padded(branch.loss_mask), padded(branch.logprobs)
    if branch.routed_experts is not None:
        sample.routed_experts = narrowed(inherited("routed_experts"))
    if branch.teacher_logprobs is not None:
        sample.teacher_logprobs = padded(branch.teacher_logprobs)
    for name in CARRIER_FIELDS:
        if carrier := getattr(branch, name):
            setattr(sample, name, replace(carrier, counts=padded(carrier.counts)))
