"""vLLM's ``/v1/chat/completions``, ``/v1/completions`` and ``/inference/v1/generate``. Its streams are incremental."""

import base64
import io
from collections.abc import Sequence

import numpy as np

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.grammar import ToolUse, states_grammar
from rollstitch.capture.engines.media import placeholders_in
from rollstitch.capture.engines.reply import Choice, Cures, Reply
from rollstitch.capture.engines.sampling import sampling_in, those_set
from rollstitch.capture.fields import Json
from rollstitch.records.sampling import LEAST_TEMPERATURE, NO_TRUNCATION
from rollstitch.wire.arrays import Array

_IDS = "set return_token_ids: true"
_LOGITS = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs"
_SHAPING = ("min_tokens", "bad_words", "watermarking")
# vllm_xargs are the arguments of a server's custom logits processors.
_FORCING = (
    "logit_bias",
    "allowed_token_ids",
    "use_beam_search",
    "trace_decode_token_ids",
    "logits_processors",
    "vllm_xargs",
)
_TRANSFER_ARGS = {"kv_transfer_params", "ec_transfer_params"}  # the token path has them beside those, in extra_args


def needs_grammar(tools: ToolUse) -> bool:
    return tools.is_binding or (tools.is_offered and tools.is_single)


class VllmReply(Reply):
    overflow_phrases = ("model's maximum context length", "model's context length", "than the maximum model length")

    @property
    def _sampling(self) -> Json:
        """The other paths ignore a ``sampling_params``."""
        return (self.request.get("sampling_params") or {}) if "token_ids" in self.request else self.request

    def samples(self) -> int:
        return int(self._sampling.get("n") or 1)

    def prompts(self) -> object:
        return self.request.get("token_ids") or self.request.get("prompt")

    def cures(self) -> Cures:
        if "messages" in self.request:
            hidden = ", and leave include_reasoning on" if self.request.get("include_reasoning") is False else ""
            return Cures(_IDS, _IDS + hidden, "set logprobs: true" + hidden, _LOGITS)
        if "token_ids" in self.request:
            return Cures(_IDS, 'keep output_mode: "tokens"', "set sampling_params.logprobs: 0 or more", _LOGITS)
        return Cures(_IDS, _IDS, "set logprobs: 0 or more, and leave echo off", _LOGITS)

    def add(self, event: Json) -> None:
        if "choices" not in event:
            raise Uncapturable(
                "the reply has no choices; only /v1/chat/completions, /v1/completions and /inference/v1/generate "
                "give exact tokens, so call one of them"
            )
        # This runs for every token of a stream, so what most events lack is tested for here, without a call.
        if not self.choices:
            self.labels["model"] = event.get("model") or self.labels["model"]
            self.labels["response_id"] = event.get("id") or event.get("request_id")
        if (prompt := event.get("prompt_token_ids")) is not None:
            self.take_shared_prompt(prompt)
        if event.get("usage"):
            self.take_usage(event)
        if places := event.get("mm_placeholders"):
            self.placeholders = placeholders_in(places)
        for given in event["choices"]:
            _add_choice(self.choice(given["index"]), given)

    def sampling(self, index: int) -> Json:
        parameters = self._sampling
        forced_by = those_set(parameters, *_FORCING)
        if parameters.get("thinking_token_budget") not in (None, -1):
            forced_by.append("thinking_token_budget")
        if set(parameters.get("extra_args") or ()) - _TRANSFER_ARGS:
            forced_by.append("extra_args")
        stated = sampling_in(parameters, those_set(parameters, *_SHAPING), forced_by)
        if stated.get("temperature") == 0:
            stated |= NO_TRUNCATION
        elif 0 < stated.get("temperature", 1) < LEAST_TEMPERATURE:
            stated["temperature"] = LEAST_TEMPERATURE
        return stated

    def takes_model_defaults(self) -> bool:
        return "token_ids" not in self.request

    def has_grammar(self, index: int, server_adds_one: bool | None) -> bool:
        if server_adds_one is None:
            server_adds_one = needs_grammar(ToolUse.of(self.request))
        return server_adds_one or states_grammar(self.request, self._sampling)

    def token_fields(self, indexes: Sequence[int]) -> dict[int, Json]:
        if self.request.get("prompt_embeds"):
            raise Uncapturable("the prompt was embeddings, which no ids describe; send prompt, not prompt_embeds")
        exact = super().token_fields(indexes)
        limit = self.request.get("truncate_prompt_tokens")
        for fields in exact.values():
            if len(fields["prompt_token_ids"]) == limit:
                raise Uncapturable(f"the prompt was truncated to {limit} ids; remove truncate_prompt_tokens")
            if self._sampling.get("logprob_token_ids"):  # the rows then hold those tokens, not the best ones
                fields["top_logprobs"] = None
        return exact

    def routes(self, encoded: str, tokens: int) -> tuple[Array, int]:
        experts = np.lib.format.read_array(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        return experts, self._sampling.get("routed_experts_prompt_start") or 0


def _add_choice(choice: Choice, given: Json) -> None:
    choice.add_ids(given.get("token_ids"))
    if logprobs := given.get("logprobs"):
        _add_logprobs(choice, logprobs)
    if words := given.get("delta") or given.get("message"):
        choice.message.add(words)
    elif text := given.get("text"):
        choice.message.text.append(text)
    if mask := given.get("sampling_mask"):
        choice.mask.add_ids(mask)
    if (prompt := given.get("prompt_token_ids")) is not None:
        choice.take_prompt(prompt)
    if finish_reason := given.get("finish_reason"):
        if finish_reason == "error":
            raise EngineFailed("vLLM ended the generation with an error")
        choice.finish_reason, choice.routes = finish_reason, given.get("routed_experts")
        choice.stopped_at = given.get("stop_reason")
        choice.take_versions(given.get("weight_versions"))


def _add_logprobs(choice: Choice, logprobs: Json) -> None:
    if entries := logprobs.get("content"):
        token = "token_id" if "token_id" in entries[0] else "token"
        for entry in entries:
            choice.named.append(entry[token])
            choice.logprobs.append(entry["logprob"])
            if row := entry.get("top_logprobs"):
                choice.heads.add_row(row, token, "logprob")
            else:
                choice.heads.counts.append(0)
    elif values := logprobs.get("token_logprobs"):
        choice.named += logprobs["tokens"]
        choice.logprobs += values
        choice.heads.add_mappings(logprobs.get("top_logprobs") or [None] * len(values))
