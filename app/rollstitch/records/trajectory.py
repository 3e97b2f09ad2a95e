"""What a seal gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Self

from rollstitch.errors import Invalid
from rollstitch.records.endings import Ending
from rollstitch.records.requests import ONE_CHAIN_MODES, Mode, OptionalField
from rollstitch.records.sample import Branch, Sample, samples_of

Disposition = Literal[
    "missing", "cancelled", "side_call", "empty", "abandoned_retry", "quarantined", "trained", "not_selected"
]
Cause = Literal[
    "retokenized", "generation_removed", "generation_changed", "prompt_edited", "media_changed", "unrelated_prompt"
]


@dataclass
class MaskReason:
    code: str
    """Stable, such as `call_missing`."""
    call_ids: list[str]
    """The calls that it concerns."""
    detail: str
    """What happened, and the cure."""


@dataclass
class Metrics:
    n_calls: int = 0
    """Captured calls, side and empty ones included."""
    roots: int = 0
    """Calls that start a chain."""
    chains: int = 0
    """Paths from a first call to a last one, once retries are settled."""
    quarantined_calls: int = 0
    """Calls whose place in the rollout is in doubt."""
    empty_generation_calls: int = 0
    """Calls that generated nothing."""
    side_calls: int = 0
    """Calls that were flagged or excluded as no part of the task."""
    parent_link_failures: int = 0
    """Calls whose stated `parent_call_id` could not be followed."""
    generated_tokens_captured: int = 0
    """The tokens that all captured calls generated."""
    generated_tokens_delivered: int = 0
    """How many of them train."""
    delivered_fraction: float = 0.0
    """Their share, from 0 to 1."""


@dataclass
class CallOutcome:
    model_call_id: str
    """The call."""
    parent_call_id: str | None
    """The call whose tokens its prompt continues, if there is just one."""
    disposition: Disposition
    """What became of it. Only a `trained` call's tokens have a loss."""


@dataclass
class BreakText:
    before: str
    """The text that both calls have just before the position."""
    expected: str
    """The nearest call's text from there."""
    found: str
    """This prompt's text from there."""
    before_tokens: list[str] = field(default_factory=list)
    """Aligned to the ids in the break's `before`. A character that spans several belongs to the last of them."""
    expected_tokens: list[str] = field(default_factory=list)
    """Likewise, for `expected`."""
    found_tokens: list[str] = field(default_factory=list)
    """Likewise, for `found`."""


@dataclass
class Break:
    """Where a call's prompt stops following the call that it most resembles."""

    model_call_id: str
    """The call whose prompt departs."""
    nearest_call_id: str
    """The first call to have shared that much of it."""
    position: int
    """The first token that differs, from 0."""
    region: Literal["prompt", "generation"]
    """The part of the nearest call in which that lies."""
    expected: list[int]
    """The nearest call's next few ids, from `position`."""
    found: list[int]
    """This prompt's."""
    before: list[int]
    """The few ids that both have just before `position`."""
    cause: Cause
    """The likeliest. Only a tokenizer can tell `retokenized`."""
    text: BreakText | None = None
    """Those ids as text, in a public record from a server that has a tokenizer."""


@dataclass(eq=False)
class Trajectory:
    rollout_id: str
    """The rollout."""
    attempt: int
    """The attempt that was sealed."""
    snapshot_id: str | None
    """Names what the seal froze; pass it to retire that. Null where nothing was sealed."""
    version: int
    """Rises with each change after the seal; pass it to retire, too."""
    group_id: str | None
    """Its group, as given."""
    task_id: str | None
    """Its task, as given."""
    metadata: dict[str, Any] | None
    """The trainer's own, as given."""
    reward: float | None
    """Its score, as given."""
    advantage: float | None
    """Its reward weighed against its group, if a batch or a step asked for that. Null if it is masked."""
    mode: Mode
    """The mode that chose what trains."""
    mask_sample: bool
    """True if it cannot be trained on. It then has no tokens."""
    mask_reasons: list[MaskReason]
    """Every reason why it is masked."""
    metrics: Metrics
    """Counts of its calls and tokens."""
    calls: list[CallOutcome]
    """What became of each call."""
    breaks: list[Break]
    """Where calls failed to chain."""
    samples: list[Sample] = field(default_factory=list, repr=False)
    """With `format=samples`: the sequences to train on. The modes `single` and `terminal` give one."""
    ending: Ending | None = None
    """How it ended. Null if it is masked."""
    min_weight_version: int | None = None
    """The oldest weights among the tokens that train. Null if any has no numbered version."""
    max_weight_version: int | None = None
    """The newest, likewise."""
    rewards: dict[str, float] | None = None
    """The named parts of its reward."""
    untrained_rewards: dict[str, float] = field(default_factory=dict)
    """The rewards of annotated calls that do not train, by call id."""
    require: list[OptionalField] = field(default_factory=list)
    """The fields that each call that trains had to have."""
    train_models: list[str] = field(default_factory=list)
    """The models that train. Empty is all."""
    # `samples` is built from it, when it is first read. A copy made by `replace` has only those.
    tree: list[Branch] = field(default_factory=list, init=False, repr=False)
    """With `format=tree`: a branch for each sample, in the same order, without what an earlier one has."""

    def with_tree(self, tree: list[Branch]) -> Self:
        if tree:
            self.tree, self._builds_samples = tree, True
            del self.samples
        return self

    @property
    def samples_or_tree(self) -> Sequence[Sample]:
        """The tree's branches, until ``samples`` is read. Then those, which their reader may have changed."""
        return self.samples if "samples" in vars(self) else self.tree

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "samples" or "_builds_samples" not in vars(self):  # a decoder asks which fields it has to fill
                raise AttributeError(f"'Trajectory' object has no attribute {name!r}")
            return vars(self).setdefault("samples", list(samples_of(self.tree)))

    @cached_property
    def response(self) -> dict[str, Any]:
        """The OpenAI Responses object. Its arrays are views of the sample's, so it costs no more memory."""
        from rollstitch.assembly.response import response_of

        if self.mode not in ONE_CHAIN_MODES:
            raise Invalid(
                "invalid_request", f"a response holds one chain, but mode={self.mode} gives many; use samples"
            )
        return response_of(self)

    def envelope(self) -> dict[str, Any]:
        """The fields that every format has."""
        return dict(zip(_ENVELOPE, _envelope_of(self), strict=True))

    def to_wire(self) -> dict[str, Any]:
        return self.envelope() | {"samples": self.samples}


_ENVELOPE = [name for name in Trajectory.__dataclass_fields__ if name not in ("samples", "tree")]
_envelope_of = attrgetter(*_ENVELOPE)
