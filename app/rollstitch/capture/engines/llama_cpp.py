"""llama.cpp's ``/completion``. It never returns prompt ids, and drops the entries of some tokens without a word."""

import math
from collections.abc import Mapping
from copy import deepcopy
from operator import itemgetter
from typing import Any

from rollstitch.capture.engines.errors import Uncapturable
from rollstitch.capture.engines.reply import Choice, Cures, Reply
from rollstitch.capture.engines.sampling import sampling_in, those_set
from rollstitch.capture.fields import Json
from rollstitch.records.sampling import NO_PENALTY, NO_TRUNCATION

_FINISH_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}
_SPLIT_CHARACTER = (
    "llama.cpp reports no logprob for a token that ends inside a UTF-8 character, and no flag brings it back: "
    "set a grammar that keeps such characters out, or use another engine"
)


class LlamaCppReply(Reply):
    overflow_phrases = ("exceeds the available context size",)
    _met_stop_string = False
    _applied: Mapping[str, Any] = {}

    def samples(self) -> int:
        return int(self.request.get("n_cmpl") or self.request.get("n") or 1)

    def prompts(self) -> object:
        return self.request.get("prompt")

    def cures(self) -> Cures:
        is_stream = self.request.get("stream")
        if not self.request.get("n_probs"):
            logprobs = "set n_probs: 1 or more"
        elif self._met_stop_string and not is_stream:
            logprobs = "set stream: true, because a plain reply drops the logprobs of its stop string"
        else:
            logprobs = _SPLIT_CHARACTER
        return Cures(
            "send prompt as the ids that /tokenize gives with add_special: true, or pass those as prompt_token_ids",
            _SPLIT_CHARACTER if is_stream else "set return_tokens: true",
            logprobs,
        )

    def add(self, event: Json) -> None:
        if "stop" not in event:
            raise Uncapturable(
                "the reply is not one of /completion, llama.cpp's only route with exact tokens; "
                "call /apply-template, /tokenize and then /completion, without response_fields"
            )
        if "prompt_progress" in event:
            return
        choice = self.choice(event.get("index", 0))
        choice.add_ids(event["tokens"])
        choice.message.text.append(event["content"])
        if entries := event.get("completion_probabilities"):
            self._add_entries(choice, entries)
        if event["stop"]:
            self._finish(choice, event)

    def _add_entries(self, choice: Choice, entries: list[Json]) -> None:
        choice.named += map(itemgetter("id"), entries)
        if any(map(_is_filler, entries)):
            raise Uncapturable(
                "a token has a probability of 1 that its top entries do not bear out, so speculative decoding made it "
                "up; start llama.cpp without --spec-type and without a draft model"
            )
        if "prob" not in entries[0]:
            self.labels["logprobs_mode"] = "raw"
            choice.logprobs += map(itemgetter("logprob"), entries)
            choice.heads.add_entries([entry.get("top_logprobs") for entry in entries], "id", "logprob")
            return
        self.labels["logprobs_mode"] = "processed"
        rows = [entry.get("top_probs") for entry in entries]
        choice.logprobs += map(_log, map(itemgetter("prob"), entries))
        known = len(choice.heads.logprobs)
        choice.heads.add_entries(rows, "id", "prob")
        choice.heads.logprobs[known:] = map(_log, choice.heads.logprobs[known:])

    def _finish(self, choice: Choice, event: Json) -> None:
        if event.get("truncated"):
            raise Uncapturable(
                "llama.cpp ran out of context and reports truncated: true, so the model may not have seen the whole "
                "prompt; raise --ctx-size, or lower n_predict"
            )
        self._met_stop_string |= event["stop_type"] == "word"
        choice.finish_reason = _FINISH_REASONS.get(event["stop_type"], "abort")
        choice.prompt_count, choice.generated_count = event["tokens_evaluated"], event["tokens_predicted"]
        self.labels["model"] = event.get("model") or self.labels["model"]
        self._applied = deepcopy(event.get("generation_settings") or {})

    def sampling(self, index: int) -> Json:
        # The reply also has the server's defaults, rounded to float32.
        settings = self.request | {
            name: round(value, 6) if isinstance(value, float) else value for name, value in self._applied.items()
        }
        samplers = settings.get("samplers")
        is_mirostat = bool(settings.get("mirostat"))

        def runs(sampler: str) -> bool:
            if is_mirostat:  # it takes the place of the whole chain
                return sampler == "temperature"
            return sampler in samplers if isinstance(samplers, list) else sampler not in ("infill", "adaptive_p")

        stated = settings | {"repetition_penalty": settings.get("repeat_penalty")}
        stated["max_tokens"] = settings.get("n_predict", settings.get("max_tokens"))
        stated |= {name: off for name, off in NO_TRUNCATION.items() if not runs(name)}
        if not runs("penalties") or settings.get("repeat_last_n") == 0:
            stated |= NO_PENALTY
        if not runs("temperature"):
            stated["temperature"] = 1.0
        elif (settings.get("temperature") or 0) < 0:
            stated["temperature"] = 0.0
        is_on = {
            "dynatemp": runs("temperature") and not is_mirostat and settings.get("dynatemp_range", 0) > 0,
            "dry": runs("dry") and settings.get("dry_multiplier") and settings.get("dry_penalty_last_n") != 0,
            "top_n_sigma": runs("top_n_sigma") and settings.get("top_n_sigma", 0) > 0,
            "typical_p": runs("typ_p") and settings.get("typical_p", 1) < 1,
            "xtc": runs("xtc") and settings.get("xtc_probability", 0) > 0 and settings.get("xtc_threshold", 0) <= 0.5,
            "adaptive_p": runs("adaptive_p"),
            "infill": runs("infill"),
            "mirostat": is_mirostat,
            "ignore_eos": settings.get("ignore_eos"),
            "grammar": settings.get("grammar") or settings.get("json_schema"),
        }
        return sampling_in(stated, those_set(is_on, *is_on), self._forced_by(settings))

    def _forced_by(self, settings: Json) -> list[str]:
        biases = self._applied.get("logit_bias") or ()
        if settings.get("ignore_eos"):  # it shows as a bias of -inf, which JSON writes as null, on each end token
            biases = [each for each in biases if each["bias"] is not None]
        is_on = {
            "logit_bias": biases or self.request.get("logit_bias"),
            "reasoning_budget_tokens": settings.get("reasoning_budget_tokens", -1) >= 0,
        }
        return those_set(is_on, *is_on)


def _is_filler(entry: Json) -> bool:
    """llama.cpp starts each entry at a probability of 1, and leaves it there for a drafted token."""
    if entry.get("logprob") != 0 and entry.get("prob") != 1:
        return False
    row = entry.get("top_logprobs") or entry.get("top_probs")
    return not row or row[0]["id"] != entry["id"]


def _log(probability: float | None) -> float | None:
    return None if probability is None else math.log(probability) if probability else -math.inf
