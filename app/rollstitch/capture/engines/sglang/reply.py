"""SGLang's ``/generate`` and ``/v1/chat/completions``. Both describe a generation in a ``meta_info`` object."""

import base64
import heapq
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.grammar import ToolUse, states_grammar
from rollstitch.capture.engines.reply import WHOLE_REPLY, Choice, Cures, Reply
from rollstitch.capture.engines.rows import Rows
from rollstitch.capture.engines.sampling import sampling_in, those_set
from rollstitch.capture.fields import Json
from rollstitch.wire.arrays import Array

_SHAPE = "give route_shape as the model's [num_hidden_layers, num_experts_per_tok]"
_LOGPROB, _ID = 0, 1  # places in a triple; the third is the token's text
_UNCOUNTED_PROMPT_TOKENS = 3  # Kimi K3's chat adapter leaves the opening of the reply out of usage


class SglangReply(Reply):
    overflow_phrases = ("model's maximum context length", "model's context length", "the maximum allowed length")

    @property
    def _is_chat(self) -> bool:
        return "messages" in self.request

    def _sampling(self, prompt_index: int = 0) -> Json:
        if self._is_chat:
            return self.request
        parameters = self.request.get("sampling_params") or {}
        own: Json = parameters[prompt_index] if isinstance(parameters, list) else parameters
        return own

    def samples(self) -> int:
        return int(self._sampling().get("n") or 1)

    def prompts(self) -> object:
        return self.request.get("input_ids") or self.request.get("text")

    def cures(self) -> Cures:
        if not self._is_chat:
            return Cures("set return_prompt_token_ids: true", WHOLE_REPLY, "set return_logprob: true")
        if self.request.get("stream"):
            return Cures(
                "set return_input_ids_in_sglext: true",
                "set return_output_ids_in_sglext: true",
                "set logprobs: true and stream: false, because a stream drops the logprobs of tokens with no text",
            )
        ids = "set return_token_ids: true"
        return Cures(ids, ids, "set logprobs: true and return_meta_info: true")

    def check_prompt_count(self, length: int, reported: int | None) -> None:
        is_templated = self._is_chat and not self.request.get("input_ids")
        if not (is_templated and reported == length - _UNCOUNTED_PROMPT_TOKENS):
            super().check_prompt_count(length, reported)

    def add(self, event: Json) -> None:
        if "meta_info" in event:
            self._add_generated(event)
        elif self._is_chat and "choices" in event:
            self._add_chat(event)
        else:
            raise Uncapturable("the reply is not one of /generate or /v1/chat/completions; call one of them")

    def _add_generated(self, event: Json) -> None:
        meta = event["meta_info"]
        # The results in a plain array have no index.
        index = event.get("index", 0 if self.request.get("stream") else len(self.choices))
        choice = self.choice(index)
        if choice.finish_reason is not None:
            raise Uncapturable(f"choice {index} goes on after it finished; {WHOLE_REPLY}")
        choice.own_labels["response_id"] = meta.get("id")
        choice.take_prompt(event.get("prompt_token_ids"))
        _add_meta(choice, meta)
        ids, known = event["output_ids"], choice.ids or []
        is_whole = len(ids) >= meta["completion_tokens"]
        if is_whole and ids[: len(known)] != known[: len(ids)]:
            raise Uncapturable(f"a cumulative chunk changes ids that were sent before it; {WHOLE_REPLY}")
        choice.add_ids(_news(ids, len(known), meta))
        if text := event.get("text"):
            # The abort of a queued request, which has no prompt_tokens, repeats all the text in any stream.
            if is_whole or "prompt_tokens" not in meta:
                choice.message.text.clear()
            choice.message.text.append(text)

    def _add_chat(self, event: Json) -> None:
        self.labels["model"] = event.get("model") or self.labels["model"]
        self.labels["response_id"] = event.get("id") or self.labels.get("response_id")
        self.take_usage(event)
        for given in event["choices"]:
            choice = self.choice(given["index"])
            choice.take_prompt(given.get("prompt_token_ids"))
            choice.message.add(given.get("delta") or given.get("message") or {})
            if meta := given.get("meta_info"):
                _add_meta(choice, meta)
            if not choice.named:
                entries = (given.get("logprobs") or {}).get("content") or ()
                choice.logprobs += map(itemgetter("logprob"), entries)
            if (ids := given.get("response_token_ids")) is not None or choice.named:
                choice.ids = list(choice.named if ids is None else ids)
            choice.finish_reason = given.get("finish_reason") or choice.finish_reason
            choice.stopped_at = given.get("matched_stop") or choice.stopped_at
        extension = event.get("sglext") or {}
        self.take_shared_prompt(extension.get("input_ids"))
        for index, ids in enumerate(extension.get("output_ids") or ()):
            self.choice(index).ids = list(ids)
        if routes := extension.get("routed_experts"):
            self.choice(0).routes = routes
        if (metadata := event.get("metadata")) and not self.choice(0).weight_versions:
            _take_versions(self.choice(0), metadata, len(self.choice(0).ids or ()))

    def sampling(self, index: int) -> Json:
        prompt_index = index // self.samples()
        parameters = self._sampling(prompt_index)
        forced_by = those_set(parameters, "logit_bias")
        if (parameters.get("beam_width") or 1) > 1:
            forced_by.append("beam_width")
        processor = self.request.get("custom_logit_processor")
        if processor[prompt_index] if isinstance(processor, list) else processor:
            forced_by.append("custom_logit_processor")
        custom = parameters.get("custom_params") or {}
        budgets = self.request.get("max_thinking_tokens"), custom.get("thinking_budget")
        if any(budget is not None and budget >= 0 for budget in budgets):
            forced_by.append("thinking_budget")
        shaped_by = those_set(parameters, "min_tokens", "min_new_tokens")
        shaped_by += those_set(self.request | parameters, "watermark")
        return sampling_in(parameters, shaped_by, forced_by)

    def takes_model_defaults(self) -> bool:
        return self._is_chat

    def has_grammar(self, index: int, server_adds_one: bool | None) -> bool:
        is_stated = states_grammar(self.request, self._sampling(index // self.samples()))
        return is_stated or bool(server_adds_one) or ToolUse.of(self.request).is_binding

    def token_fields(self, indexes: Sequence[int]) -> dict[int, Json]:
        if names := those_set(self.request, "input_embeds", "positional_embed_overrides"):
            raise Uncapturable(f"the prompt was embeddings, which no ids describe; send input_ids, not {names[0]}")
        for index in indexes:
            if self.choices[index].mask.tokens:
                _take_mask_logprobs(self.choices[index])
        return super().token_fields(indexes)

    def routes(self, encoded: str, tokens: int) -> tuple[Array, int]:
        if self.route_shape is None:
            raise Uncapturable(f"the reply has routed experts, and SGLang does not send their shape; {_SHAPE}")
        data, (layers, k) = base64.b64decode(encoded), self.route_shape
        start = self.request.get("routed_experts_start_len") or 0
        rows = tokens - 1 - start
        if len(data) != rows * layers * k * 4:
            raise Uncapturable(
                f"routed_experts has {len(data)} bytes, which is not {rows} rows of {layers} x {k} int32; {_SHAPE}"
            )
        return np.frombuffer(data, "<i4").reshape(rows, layers, k), start


def _add_meta(choice: Choice, meta: Json) -> None:
    if finish := meta.get("finish_reason"):
        if finish["type"] == "abort" and (finish.get("status_code") or 0) >= 400:
            raise EngineFailed(f"SGLang aborted the request: {str(finish.get('message'))[:500]}")
        choice.finish_reason = finish["type"]
    choice.prompt_count = meta.get("prompt_tokens", choice.prompt_count)
    choice.generated_count = meta["completion_tokens"]
    triples = _news(meta.get("output_token_logprobs"), len(choice.logprobs), meta)
    choice.logprobs += map(itemgetter(_LOGPROB), triples)
    choice.named += map(itemgetter(_ID), triples)
    choice.heads.add_entries(_news(meta.get("output_top_logprobs"), len(choice.heads.counts), meta), _ID, _LOGPROB)
    choice.mask.add_ids(_news(meta.get("output_token_sampling_mask"), len(choice.mask.counts), meta))
    choice.mask_logprobs += _news(meta.get("output_token_sampling_logprobs"), len(choice.mask_logprobs), meta)
    choice.routes = meta.get("routed_experts") or choice.routes
    if finish:
        _take_versions(choice, meta, meta["completion_tokens"])


def _take_mask_logprobs(choice: Choice) -> None:
    """The usual logprobs and heads are from before top-k and top-p, so they do not go with a sampling mask."""
    ids, mask = choice.ids or [], choice.mask
    if not len(choice.mask_logprobs) == len(mask.counts) == len(ids) or not all(mask.counts):
        raise Uncapturable(
            "the reply has sampling masks, but not a mask and its output_token_sampling_logprobs for every token; "
            "upgrade SGLang, or leave return_sampling_mask off"
        )
    width, heads, logprobs, end = max(choice.heads.counts, default=0), Rows(), [], 0
    for token, count, given in zip(ids, mask.counts, choice.mask_logprobs, strict=True):
        end += count
        if isinstance(given, list):  # sampling_logprobs_mode "support" has one for each token of the mask
            row = dict(zip(mask.tokens[end - count : end], given, strict=True))
            logprobs.append(row.get(token))
            heads.add_mappings([dict(heapq.nlargest(width, row.items(), key=itemgetter(1)))])
        else:
            logprobs.append(given)
    choice.logprobs, choice.heads = logprobs, heads
    choice.own_labels["logprobs_mode"] = "processed"


def _news(values: list[Any] | None, known: int, meta: Json) -> list[Any]:
    """What a chunk adds to ``known`` values. No field says whether a stream is cumulative, but the count does."""
    total = meta["completion_tokens"]
    # A cumulative chunk shares its lists with the running request, so they can be ahead of its count.
    if not values or len(values) >= total:
        return (values or [])[known:]
    if (meta.get("finish_reason") or {}).get("type") == "abort":  # it may repeat what was sent
        return values[max(len(values) - (total - known), 0) :]
    return values


def _take_versions(choice: Choice, holder: Json, generated: int) -> None:
    if spans := holder.get("weight_versions"):
        choice.take_versions(spans)
    elif generated:  # a lone version names the last weights, which may have come in mid-reply
        choice.take_versions([{"version": holder.get("weight_version"), "start": generated - 1, "end": generated}])
