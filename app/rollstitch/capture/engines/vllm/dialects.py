"""vLLM's chat, completions and token paths.

vLLM names a top logprob by its text or by its id, never both. So where the agent asks for them as text, it gets them,
and that call has no heads.
"""

from abc import abstractmethod
from itertools import islice
from typing import ClassVar

from pydantic import BaseModel

from rollstitch.capture.engines.dialect import (
    CHAT_PROBE,
    PROBE_IDS,
    Asked,
    Dialect,
    Wanted,
    blank,
    cut_rows,
    says_nothing,
    unasked,
)
from rollstitch.capture.engines.sampling import CHAT_LIMITS
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid
from rollstitch.records.validation import validated

_EVERY_TOKEN = -1  # as a number of top logprobs


class _Asked(Asked):
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None
    logprob_token_ids: list[int] | None = None  # these take the place of the top ones


class _ChatAsked(_Asked):
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool = True


class _CompletionsAsked(_Asked):
    logprobs: int | None = None
    echo: bool | None = None


class _Sampling(BaseModel):
    logprobs: int | None = None


class _GenerateAsked(_Asked):
    sampling_params: _Sampling


def _at_least(asked: int | None, needed: int) -> int:
    return _EVERY_TOKEN if asked == _EVERY_TOKEN else max(asked or 0, needed)


def _row_for(heads: int) -> int:
    """A listed row starts with the sampled token, which can displace the last of the top ones."""
    return heads + 1 if heads else 0


class _VllmDialect(Dialect):
    _latest: Json | None = None  # of the events that have choices

    def _owes(self, event: Json) -> bool:
        """Whether the agent gets this event without choices, which in a stream holds the usage."""
        if event.get("choices") is None or self.asked.wants_usage or not self.asked.stream:
            return True
        # It is on the last chunk, which without our request for usage would have been the one before.
        if self._latest is not None and (fingerprint := event.get("system_fingerprint")):
            self._latest["system_fingerprint"] = fingerprint
        return False


class _OpenAiDialect(_VllmDialect):
    _row: int | None = None  # the agent's number of top logprobs, where the engine is asked for more
    _hides_reasoning = False

    def _widen(self, request: Json, asked: _Asked, wanted: Wanted, wants_logprobs: bool) -> None:
        self.asked, self.request = asked, request | {"return_token_ids": True, "return_weight_versions": True}
        self._added = unasked(
            token_ids=asked.return_token_ids,
            prompt_token_ids=asked.return_token_ids,
            weight_versions=asked.return_weight_versions,
            logprobs=wants_logprobs,
            routed_experts=not wanted.routes,
        )
        self._drops_empty_chunks = not asked.return_token_ids
        self._choose_streaming(wanted.routes or not wanted.live_streams)

    def narrow(self, event: Json) -> bool:
        if self._drops_empty_chunks and "prompt_token_ids" in event:
            event["prompt_token_ids"] = None
        choices = event.get("choices")
        if not choices:
            return self._owes(event)
        self._latest = event
        for choice in choices:
            blank(choice, self._added)
            if self._row is not None or self._hides_reasoning:
                self._narrow_choice(choice)
        return bool(choices[0].get("delta")) or not (self._drops_empty_chunks and all(map(says_nothing, choices)))

    @abstractmethod
    def _narrow_choice(self, choice: Json) -> None: ...


class VllmChat(_OpenAiDialect):
    probe = CHAT_PROBE
    limit_names = CHAT_LIMITS

    def __init__(self, request: Json, wanted: Wanted) -> None:
        asked = validated(_ChatAsked, request)
        self._hides_reasoning = not asked.include_reasoning
        self._widen(request, asked, wanted, bool(asked.logprobs))
        wants_text = asked.logprobs and not asked.return_tokens_as_token_ids
        self.has_heads = bool(wanted.heads) and not (asked.logprob_token_ids or (wants_text and asked.top_logprobs))
        # The sampled token's bytes spell it even where its name is an id.
        self._respells = bool(wants_text and self.has_heads)
        row = _at_least(asked.top_logprobs, _row_for(wanted.heads) if self.has_heads else 0)
        self.request |= {"logprobs": True, "top_logprobs": row}
        if asked.logprobs and row != (asked.top_logprobs or 0):
            self._row = asked.top_logprobs or 0
        if self.has_heads:
            self.request["return_tokens_as_token_ids"] = True
        if self._hides_reasoning:  # otherwise vLLM withholds every id
            self.request["include_reasoning"] = True

    def _narrow_choice(self, choice: Json) -> None:
        if self._hides_reasoning:
            blank(choice.get("message") or choice.get("delta") or {}, ["reasoning", "reasoning_content"])
        if self._row is not None and (logprobs := choice.get("logprobs")):
            cut_rows(logprobs, self._row)
            if self._respells:
                for entry in logprobs["content"]:
                    entry["token"] = bytes(entry.get("bytes") or ()).decode(errors="replace")


class VllmCompletions(_OpenAiDialect):
    probe: ClassVar[Json] = {"prompt": PROBE_IDS, "max_tokens": 1}

    def __init__(self, request: Json, wanted: Wanted) -> None:
        asked = validated(_CompletionsAsked, request)
        if asked.echo:
            raise Invalid(
                "uncapturable_request",
                "echo cannot be captured, as vLLM leaves the echoed text out when it returns ids; "
                "remove echo, or call the engine outside the rollout's URL",
            )
        wants_logprobs = asked.logprobs is not None
        self._widen(request, asked, wanted, wants_logprobs)
        wants_text = wants_logprobs and not asked.return_tokens_as_token_ids
        self.has_heads = bool(wanted.heads) and not (asked.logprob_token_ids or wants_text)
        self.request["logprobs"] = _at_least(asked.logprobs, wanted.heads if self.has_heads else 0)
        if self.request["logprobs"] != asked.logprobs:
            self._row = asked.logprobs
        if self.has_heads:
            self.request["return_tokens_as_token_ids"] = True

    def _narrow_choice(self, choice: Json) -> None:
        if self._row is not None and (logprobs := choice.get("logprobs")):
            logprobs["top_logprobs"] = [
                row and dict(list(islice(row.items(), 1)) + _best(row, self._row)) for row in logprobs["top_logprobs"]
            ]


def _best(row: dict[str, float], count: int) -> list[tuple[str, float]]:
    return sorted(row.items(), key=lambda item: -item[1])[:count]


class VllmGenerate(_VllmDialect):
    probe: ClassVar[Json] = {"token_ids": PROBE_IDS, "sampling_params": {"max_tokens": 1}}
    nests_sampling = True
    asked: _GenerateAsked

    def __init__(self, request: Json, wanted: Wanted) -> None:
        self.asked = asked = validated(_GenerateAsked, request)
        row = asked.sampling_params.logprobs
        widened = _at_least(row, _row_for(wanted.heads))
        self.request = request | {
            "return_token_ids": True,
            "sampling_params": request["sampling_params"] | {"logprobs": widened},
        }
        self.has_heads = bool(wanted.heads)
        self._row = None if widened == row else row
        self._added = unasked(
            prompt_token_ids=asked.return_token_ids, logprobs=row is not None, routed_experts=not wanted.routes
        )
        self._choose_streaming(needs_whole_reply=False)

    def narrow(self, event: Json) -> bool:
        blank(event, self._added)
        if self.asked.stream and not self.asked.return_token_ids:
            event.pop("prompt_token_ids", None)
        if not event.get("choices"):
            return self._owes(event)
        self._latest = event
        for choice in event["choices"]:
            blank(choice, self._added)
            if self._row is not None and (logprobs := choice.get("logprobs")):
                cut_rows(logprobs, max(self._row, 1))
        return True
