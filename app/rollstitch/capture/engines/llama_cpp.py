"""llama.cpp's ``/completion``. It never returns prompt ids, and drops the entries of some tokens without a word."""

import math
from operator import itemgetter

from rollstitch.capture.engines.errors import Uncapturable
from rollstitch.capture.engines.reply import Choice, Cures, Json, Reply

_FINISH_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}
_SPLIT_CHARACTER = (
    "llama.cpp reports no logprob for a token that ends inside a UTF-8 character, and no flag brings it back: "
    "set a grammar that keeps such characters out, or use another engine"
)


class LlamaCppReply(Reply):
    _met_stop_string = False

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
        if "prob" not in entries[0]:
            self.labels["logprobs_mode"] = "raw"
            choice.logprobs += map(itemgetter("logprob"), entries)
            choice.heads.add_entries([entry.get("top_logprobs") for entry in entries], "id", "logprob")
            return
        self.labels["logprobs_mode"] = "processed"
        rows = [entry.get("top_probs") for entry in entries]
        if not all(rows):
            raise Uncapturable(
                "a token has no top_probs, so speculative decoding made up its probability; "
                "turn off post_sampling_probs or speculative decoding"
            )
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
        applied = (event.get("generation_settings") or {}).get("temperature")
        # The reply rounds it to float32, and also states the server's default.
        self.labels["temperature"] = None if applied is None else max(round(applied, 6), 0.0)


def _log(probability: float | None) -> float | None:
    return None if probability is None else math.log(probability) if probability else -math.inf
