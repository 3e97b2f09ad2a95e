"""What every engine's reply comes to, and the checks that it must pass: ids, logprobs and counts all agree."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from rollstitch.capture.engines.errors import Uncapturable
from rollstitch.capture.engines.media import Placeholders
from rollstitch.capture.engines.message import Message
from rollstitch.capture.engines.rows import Rows, id_array, spelled_ids
from rollstitch.capture.fields import Json
from rollstitch.errors import shown
from rollstitch.records.capture import ENGINE_SENTINEL, HIGHEST_LOGPROB
from rollstitch.records.endings import ending_of_reply
from rollstitch.wire.arrays import Array

WHOLE_REPLY = "pass the engine's whole reply, unchanged, with the request that it answers"


@dataclass(frozen=True, slots=True)
class Cures:
    """What to change in a request whose reply lacks each part."""

    prompt: str
    ids: str
    logprobs: str
    logits: str = WHOLE_REPLY


@dataclass(slots=True)
class Choice:
    prompt: Array | None = None
    ids: list[int] | None = None  # None until the reply gives some, if only an empty list
    logprobs: list[Any] = field(default_factory=list)
    named: list[Any] = field(default_factory=list)  # the token that each logprob is for: an id, its spelling, or text
    heads: Rows = field(default_factory=Rows)
    mask: Rows = field(default_factory=Rows)
    mask_logprobs: list[Any] = field(default_factory=list)  # SGLang's, under each row of the mask
    routes: str | None = None  # as the engine encoded them
    weight_versions: list[Json] | None = None
    message: Message = field(default_factory=Message)
    finish_reason: str | None = None
    stopped_at: str | int | None = None  # the stop string or token id that the engine names
    own_labels: Json = field(default_factory=dict)  # where choices differ in them
    prompt_count: int | None = None  # as the engine reported them for this choice
    generated_count: int | None = None

    @property
    def has_output(self) -> bool:
        message = self.message
        return bool(self.ids or self.logprobs or message.text or message.reasoning or message.tool_calls)

    def add_ids(self, ids: list[int] | None) -> None:
        if ids is not None:
            if self.ids is None:
                self.ids = []
            self.ids += ids

    def take_prompt(self, ids: object) -> None:
        if self.prompt is None and _is_given(ids):
            self.prompt = id_array("prompt_token_ids", ids)

    def take_versions(self, spans: list[Json] | None) -> None:
        if spans:
            labelled = [span for span in spans if span["version"] is not None]
            self.weight_versions = [{name: span[name] for name in ("version", "start", "end")} for span in labelled]


class Reply(ABC):
    """One reply, gathered event by event. An engine's subclass knows its words, and leaves the checks to this class."""

    # How the engine says that a prompt has outgrown the context. Neither vLLM nor SGLang has a code for that.
    overflow_phrases: ClassVar[tuple[str, ...]]

    def __init__(self, request: Json, prompt_token_ids: object, route_shape: Sequence[int] | None) -> None:
        self.request, self.route_shape = request, route_shape
        self.choices: dict[int, Choice] = {}
        self.labels: Json = {"model": request.get("model")}
        self.shared_prompt: Array | None = None  # one that the reply gives for all its choices
        self.usage: tuple[int | None, int | None] = (None, None)  # over the prompts, and over the choices
        self.placeholders: Placeholders = {}
        self._given_prompt = prompt_token_ids

    @abstractmethod
    def add(self, event: Json) -> None: ...

    @abstractmethod
    def cures(self) -> Cures: ...

    @abstractmethod
    def samples(self) -> int:
        """Choices for each prompt."""

    @abstractmethod
    def prompts(self) -> object:
        """The request's prompt or batch of prompts, as text or ids. None for a chat."""

    @abstractmethod
    def sampling(self, index: int) -> Json:
        """What the request and the reply state of a choice's temperature and `Sampling`."""

    def takes_model_defaults(self) -> bool:
        """Whether settings that `sampling` lacks come from the model's generation config."""
        return False

    def has_grammar(self, index: int, server_adds_one: bool | None) -> bool:
        """Whether the logits were masked with a grammar before even raw logprobs were taken."""
        return False

    def routes(self, encoded: str, tokens: int) -> tuple[Array, int] | None:
        """The routed experts of a prompt and generation of this many tokens, and the position of their first row."""
        return None

    def choice(self, index: object) -> Choice:
        if type(index) is not int or index < 0:
            raise ValueError(f"a choice has the index {shown(index)}")
        return self.choices.get(index) or self.choices.setdefault(index, Choice())

    def take_shared_prompt(self, ids: object) -> None:
        if self.shared_prompt is None and _is_given(ids):
            self.shared_prompt = id_array("prompt_token_ids", ids)

    def take_usage(self, event: Json) -> None:
        # Beside a streamed choice, usage is a running count for that choice alone.
        if (usage := event.get("usage")) and not (self.request.get("stream") and event.get("choices")):
            self.usage = usage.get("prompt_tokens"), usage.get("completion_tokens")

    def check_prompt_count(self, length: int, reported: int | None) -> None:
        if reported is not None and reported != length:
            raise Uncapturable(
                f"the prompt has {length} ids, but the engine counted {shown(reported)}, so it was truncated or "
                f"tokenized otherwise; keep it within the context, and {self.cures().prompt}"
            )

    def exact_choices(self) -> dict[int, Json]:
        """The token fields of each choice's capture, in order."""
        samples = self.samples()
        expected = samples * len(self._sent_prompts())
        finished = sum(choice.finish_reason is not None for choice in self.choices.values())
        if finished != expected or max(self.choices, default=-1) != expected - 1:
            raise Uncapturable(
                f"the reply finishes {finished} choices, but the request asks for {expected}, so it was cut short or "
                f"answers another request; {WHOLE_REPLY}"
            )
        exact = self.token_fields(range(expected))
        fields = list(exact.values())
        self.check_prompt_count(sum(len(each["prompt_token_ids"]) for each in fields[::samples]), self.usage[0])
        self._check_generated_count(sum(len(each["generation_token_ids"]) for each in fields), self.usage[1])
        return exact

    def cut_choices(self) -> dict[int, Json]:
        """The same for a stream that broke off: of each choice that had begun, as far as it came."""
        begun = [index for index, choice in sorted(self.choices.items()) if choice.has_output]
        for index in begun:
            self.choices[index].finish_reason, self.choices[index].generated_count = "abort", None
        return self.token_fields(begun) if begun else {}

    def token_fields(self, indexes: Sequence[int]) -> dict[int, Json]:
        samples, sent, exact = self.samples(), self._sent_prompts(), {}
        for index in indexes:
            choice = self.choices[index]
            try:
                prompt = self._prompt(choice, sent[index // samples], is_alone=len(sent) == 1)
                exact[index] = self._token_fields(choice, prompt)
            except Uncapturable as error:
                if samples * len(sent) == 1:
                    raise
                raise Uncapturable(f"choice {index}: {error.detail}") from None
        return exact

    def _sent_prompts(self) -> list[object]:
        prompts = self.prompts()
        return prompts if isinstance(prompts, list) and _is_batch(prompts) else [prompts]

    def _prompt(self, choice: Choice, sent: object, is_alone: bool) -> Array:
        prompt = self.shared_prompt if choice.prompt is None else choice.prompt
        if prompt is None:
            if isinstance(sent, list) and str not in set(map(type, sent)):
                prompt = id_array("the request's prompt", sent)
            elif is_alone and self._given_prompt is not None:
                prompt = id_array("prompt_token_ids", self._given_prompt)
            else:
                raise Uncapturable(f"the reply has no prompt ids; {self.cures().prompt}")
        elif isinstance(sent, list) and len(prompt) < len(sent):
            raise Uncapturable(
                f"the prompt was truncated from {len(sent)} ids to {len(prompt)}; "
                "keep it within the context, and turn truncation off"
            )
        self.check_prompt_count(len(prompt), choice.prompt_count)
        return prompt

    def _check_generated_count(self, length: int, reported: int | None) -> None:
        if reported is not None and reported != length:
            raise Uncapturable(
                f"the reply has {length} generated ids, but the engine counted {shown(reported)}; {self.cures().ids}"
            )

    def _token_fields(self, choice: Choice, prompt: Array) -> Json:
        is_abort = ending_of_reply(choice.finish_reason, 0, None) == "aborted"
        if choice.ids is None and (choice.has_output or not is_abort):
            raise Uncapturable(f"the reply has no generated ids; {self.cures().ids}")
        ids = choice.ids or []
        self._check_generated_count(len(ids), choice.generated_count)
        fields: Json = {
            "prompt_token_ids": prompt,
            "generation_token_ids": id_array("the generation", ids),
            "generation_log_probs": self._logprobs(choice, ids),
            "top_logprobs": choice.heads.carrier("top_logprobs"),
            "sampling_mask": choice.mask.carrier("sampling_mask"),
            "weight_versions": choice.weight_versions or None,
            "finish_reason": choice.finish_reason,
        }
        # A call that generated nothing may not have run its prompt either.
        if ids and choice.routes and (routes := self.routes(choice.routes, len(prompt) + len(ids))):
            fields["routed_experts"], fields["routed_experts_start"] = routes
        return fields

    def _logprobs(self, choice: Choice, ids: list[int]) -> Array:
        if len(choice.logprobs) != len(ids):
            raise Uncapturable(
                f"the reply has {len(choice.logprobs)} logprobs for {len(ids)} generated ids; {self.cures().logprobs}"
            )
        named = spelled_ids(choice.named) if choice.named and isinstance(choice.named[0], str) else choice.named
        if named and named != ids:
            at = next(at for at, (one, other) in enumerate(zip(named, ids, strict=True)) if one != other)
            raise Uncapturable(
                f"logprob {at} is for token {shown(named[at])}, but token {ids[at]} was generated; {WHOLE_REPLY}"
            )
        logprobs = np.array(choice.logprobs, np.float64)
        if (missing := ~(logprobs > ENGINE_SENTINEL)).any():
            at = int(missing.argmax())
            raise Uncapturable(
                f"logprob {at} is {shown(choice.logprobs[at])}, the engine's mark for a value that is missing or not "
                "finite; look for NaN in the model, or a token forced against its distribution"
            )
        if (logits := logprobs > HIGHEST_LOGPROB).any():
            at = int(logits.argmax())
            raise Uncapturable(f"logprob {at} is {logprobs[at]}, which is no log probability; {self.cures().logits}")
        return logprobs


def _is_given(ids: object) -> bool:
    return isinstance(ids, np.ndarray) or bool(ids)


def _is_batch(prompts: list[Any]) -> bool:
    # llama.cpp takes one prompt that mixes ids and text.
    return bool(prompts) and not any(isinstance(each, int) for each in prompts)
