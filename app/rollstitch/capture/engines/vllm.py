"""vLLM's ``/v1/chat/completions``, ``/v1/completions`` and ``/inference/v1/generate``. Its streams are incremental."""

import base64
import io

import numpy as np

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.media import placeholders_in
from rollstitch.capture.engines.reply import Choice, Cures, Json, Reply
from rollstitch.records.arrays import Array

_IDS = "set return_token_ids: true"
_LOGITS = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs"


class VllmReply(Reply):
    @property
    def _sampling(self) -> Json:
        return self.request.get("sampling_params") or self.request

    def samples(self) -> int:
        return int(self._sampling.get("n") or 1)

    def prompts(self) -> object:
        return self.request.get("token_ids") or self.request.get("prompt")

    def cures(self) -> Cures:
        if "messages" in self.request:
            hidden = ", and leave include_reasoning on" * (self.request.get("include_reasoning") is False)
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
        if prompt := event.get("prompt_token_ids"):
            self.take_shared_prompt(prompt)
        if event.get("usage"):
            self.take_usage(event)
        if places := event.get("mm_placeholders"):
            self.placeholders = placeholders_in(places)
        for given in event["choices"]:
            _add_choice(self.choice(given["index"]), given)

    def exact_choices(self) -> list[tuple[Choice, Json]]:
        if self.request.get("prompt_embeds"):
            raise Uncapturable("the prompt was embeddings, which no ids describe; send prompt, not prompt_embeds")
        self.labels["temperature"] = self._sampling.get("temperature")
        exact = super().exact_choices()
        limit = self.request.get("truncate_prompt_tokens")
        if limit and any(len(fields["prompt_token_ids"]) == limit for _, fields in exact):
            raise Uncapturable(f"the prompt was truncated to {limit} ids; remove truncate_prompt_tokens")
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
    if prompt := given.get("prompt_token_ids"):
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
            choice.heads.add_row(entry.get("top_logprobs"), token, "logprob")
    elif values := logprobs.get("token_logprobs"):
        choice.named += logprobs["tokens"]
        choice.logprobs += values
        choice.heads.add_mappings(logprobs.get("top_logprobs") or [None] * len(values))
