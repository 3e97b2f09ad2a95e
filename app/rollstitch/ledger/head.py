"""A rollout's head: the little that changes."""

import os
import time
from typing import Any, Literal

import orjson
from msgspec import Struct, field, structs

from rollstitch.errors import Conflict, shown
from rollstitch.ledger import rows
from rollstitch.records.endings import Ending
from rollstitch.records.requests import FIXED_FACTS, ONE_CHAIN_MODES, Mode, OptionalField, State, View
from rollstitch.records.steps import DropCause
from rollstitch.records.validation import validated

TOUCH_SECONDS = 1.0
_LASTING_FACTS: tuple[str, ...] = ("group_id", "task_id")
_TERMINAL_FACTS = ("terminal_call_id", "terminal_response_id")


class Head(Struct):
    """Not a dataclass, since every seal copies it twice."""

    attempt: int
    opened: int  # epoch microseconds
    state: State = "open"
    facts: dict[str, Any] = field(default_factory=dict)
    snapshot_id: str | None = None
    version: int = 0
    sealed_at: float | None = None
    retired_at: float | None = None
    # The first seal's view, the calls that its filter excluded, and its verdict.
    mode: Mode | None = None
    require: list[OptionalField] = field(default_factory=list)
    excluded: list[str] | None = field(default_factory=list)  # None until the filter has been applied
    mask_codes: list[str] = field(default_factory=list)
    metrics: rows.Cells | None = None
    late_reasons: list[rows.Cells] = field(default_factory=list)  # found only when the samples were built
    damaged: bool = False  # it, or the public record, failed its checksum
    ending: Ending | None = None
    touched: float = 0.0  # when a record last arrived, to within `TOUCH_SECONDS`
    sealed_keys: list[str] = field(default_factory=list)  # of the metadata that seals added
    is_stale: bool = False  # it is sealed, and the verdict here and in its public record has yet to catch up
    settings: dict[str, Any] = field(default_factory=dict)  # its own, over the run's
    spent: list[int] | None = None  # calls and tokens; counted only once a ceiling has applied
    versions: rows.Cells = (None, None)  # the oldest and newest weights of the tokens that train
    sample_tokens: int = 0  # in all of its samples, context included
    timed_out: bool = False  # its group's deadline came before it was finished
    step: str | None = None  # that holds it, or has released it
    ticket: int = 0  # of the latest step to pin it or let it go, so that an earlier one cannot any more
    trained: bool | None = None  # known once its step is released
    drop_cause: DropCause | Literal["surplus"] | None = None
    train_models: list[str] = field(default_factory=list)  # of the first seal's view
    awaited_call: str | None = None  # one of the training calls that lack the teacher's logprobs that it requires
    earlier: list[rows.Cells] | None = None  # the cells of each `EarlierAttempts`; None if they were not counted

    @classmethod
    def read(cls, stored: bytes) -> "Head":
        try:
            return cls(**rows.HEAD.named(rows.verified(stored)))
        except rows.Corrupt:
            return cls(0, time.time_ns() // 1000, damaged=True, mask_codes=["store_corrupt"])

    def stored(self) -> bytes:
        return rows.checksummed(rows.HEAD.row_of(self))

    def but(self, **changes: Any) -> "Head":
        """A copy."""
        return structs.replace(self, **changes)

    def sealed(self, facts: dict[str, Any], view: View) -> "Head":
        """This head as a first seal leaves it, before the verdict."""
        return self.but(
            state="sealed",
            facts=facts,
            sealed_keys=self.sealed_keys_with(facts),
            snapshot_id=os.urandom(16).hex(),
            version=1,
            sealed_at=time.time(),
            mode=view.mode,
            require=sorted(set(view.require)),
            train_models=view.train_models,
            excluded=None,
            is_stale=True,
        )

    def rehearsed(self, facts: dict[str, Any]) -> "Head":
        """This head with a dry run's facts."""
        head, is_sealed = self.but(facts=facts), self.state != "open"
        if not is_sealed or facts.get("exclude") != self.facts.get("exclude"):
            head.excluded = None
        if any(facts.get(name) != self.facts.get(name) for name in FIXED_FACTS):
            head.snapshot_id, head.version = None, 0  # another trajectory must not be able to retire the snapshot
        return head

    @property
    def view(self) -> View:
        return View(mode=self.mode or "single", format="samples", require=self.require, train_models=self.train_models)

    def view_for(self, asked: View, run_mode: Mode | None) -> View:
        """What a reader leaves unsaid is as the first seal had it, or before that as the run's settings say."""
        mode = self.mode or run_mode or "single"
        if mode == "single" and not self.require and not self.train_models:
            return asked
        said = {name: getattr(asked, name) for name in asked.model_fields_set & View.model_fields.keys()}
        view = {"mode": mode, "require": self.require, "train_models": self.train_models} | said
        return validated(View, {"format": "response" if view["mode"] in ONE_CHAIN_MODES else "samples"} | view)

    @property
    def last_active(self) -> float:
        """No earlier than its last record, its seal and its retirement."""
        return max(self.opened / 1e6, self.touched, self.sealed_at or 0, self.retired_at or 0) + (
            TOUCH_SECONDS if self.state == "open" else 0
        )

    def earlier_attempts(self) -> list[rows.Cells]:
        if self.earlier is None and self.attempt:
            return [("unknown", None, self.attempt, None, None, None, None)]
        return list(self.earlier or ())

    def lasting_labels(self) -> dict[str, Any]:
        """What the next attempt inherits. The metadata that a seal added is about this attempt alone."""
        labels = {name: value for name, value in self.facts.items() if name in _LASTING_FACTS}
        sealed = set(self.sealed_keys)
        metadata = {key: value for key, value in self.facts.get("metadata", {}).items() if key not in sealed}
        return labels | {"metadata": metadata} if metadata else labels

    def sealed_keys_with(self, facts: dict[str, Any]) -> list[str]:
        return self.sealed_keys + sorted(facts.get("metadata", {}).keys() - self.facts.get("metadata", {}).keys())

    def standing(self) -> dict[str, int]:
        """What the rollout adds to its run's totals."""
        if self.metrics is None:
            return {"open": 1}
        metrics = rows.METRICS.named(self.metrics)
        return {
            "sealed": 1,
            "retired": self.state == "retired",
            "masked": bool(self.mask_codes),
            "tokens_sealed": metrics["generated_tokens_captured"],
            "tokens_delivered": metrics["generated_tokens_delivered"],
            **{f"reason:{code}": 1 for code in self.mask_codes},
        }

    def labels(self) -> list[str]:
        """What a listing finds it by."""
        labels = [label("state", self.state)] + [label("mask_reason", code) for code in self.mask_codes]
        labels += [label(name, self.facts[name]) for name in ("group_id", "task_id") if name in self.facts]
        if self.metrics is not None:
            labels.append(label("masked", bool(self.mask_codes)))
        return labels

    def check_attempt(self, attempt: int | None) -> None:
        if attempt not in (None, self.attempt) and not self.damaged:  # a damaged head has forgotten its attempt
            cure = "stop this writer" if (attempt or 0) < self.attempt else "open the new attempt first"
            raise Conflict(
                "wrong_attempt", f"attempt is {attempt}, but the rollout is at attempt {self.attempt}; {cure}"
            )

    def check_in_no_step(self, cure: str) -> None:
        if self.step is not None:
            raise Conflict("rollout_in_step", f"the rollout is in step {self.step}; {cure}")

    def facts_with(self, stated: dict[str, Any]) -> dict[str, Any]:
        """The facts once ``stated`` is added. One may be added, but never changed."""
        facts = dict(self.facts)
        for name, value in stated.items():
            if name == "metadata":
                known = facts.get(name, {})
                for key in value.keys() & known.keys():
                    _require_same(f"metadata.{key[:80]}", value[key], known[key])
                facts[name] = known | value | known  # the stored values stay, or a NaN would look like a change
            elif name in facts or (name in FIXED_FACTS and self.state != "open" and not self.timed_out):
                _require_same(name, value, facts.get(name))
            else:
                facts[name] = value
        return facts


def overridden(facts: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """``stated`` wins, and metadata by key. A terminal named in either way replaces one named in the other."""
    if not stated.keys().isdisjoint(_TERMINAL_FACTS):
        facts = {name: value for name, value in facts.items() if name not in _TERMINAL_FACTS}
    if "metadata" in facts and "metadata" in stated:
        stated = stated | {"metadata": facts["metadata"] | stated["metadata"]}
    return facts | stated


def label(name: str, value: object) -> str:
    return f"{name}={orjson.dumps(value).decode()}"


def _require_same(name: str, value: object, known: object) -> None:
    # As JSON too, because a NaN in metadata is unequal to itself.
    if value != known and orjson.dumps(value) != orjson.dumps(known):
        was = "the first seal left it out" if known is None else f"it was already given as {shown(known)}"
        raise Conflict("fact_conflict", f"{name} is {shown(value)}, but {was}; repeat the same facts, or use dry_run")
