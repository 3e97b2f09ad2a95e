"""What continuation decided for one call, and what its captures then say of it.

A parent is stated only if the engine reports the very prompt that was planned.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollstitch.capture.continuation.fingerprint import VERSION, after_reply, reasoning_digest, steering_of
from rollstitch.capture.continuation.lineage import METADATA_KEY, Note, sequence_digest
from rollstitch.capture.continuation.outcomes import CALLS, Outcome
from rollstitch.capture.engines.reply import ABORTS, Choice

Json = dict[str, Any]
_CUTS = ("length", "repetition", *ABORTS)


def max_tokens_of(request: Json) -> int | None:
    limit = request.get("max_completion_tokens") or request.get("max_tokens")
    return limit if isinstance(limit, int) else None


@dataclass(slots=True)
class Plan:
    request: Json
    outcome: Outcome
    context: str | None = None  # the request's fingerprint; None if nothing may continue this call
    parent_call_id: str | None = None
    prompt: list[int] | None = None
    added: Json = field(default_factory=dict)  # to the engine's request

    def mark(self, captures: list[Json], choices: list[Choice]) -> None:
        outcome, parent_call_id = self.outcome, self.parent_call_id
        if self.prompt is not None and not np.array_equal(captures[0]["prompt_token_ids"], self.prompt):
            outcome, parent_call_id = Outcome.IDS_IGNORED, None
        CALLS.labels(outcome).inc()
        for capture, choice in zip(captures, choices, strict=True):
            said: Json = {"outcome": outcome.value}
            if parent_call_id is not None:
                capture["parent_call_id"] = parent_call_id
            if self.context is not None:
                said |= self._note(capture, choice).model_dump()
                capture["fingerprint_version"] = VERSION
                capture["continuation_fingerprint"] = after_reply(self.context, choice.message)
                capture["continuation_context_digest"] = self.context
                capture["continuation_context_len"] = len(self.request["messages"])
            capture["metadata"] = {METADATA_KEY: said}

    def _note(self, capture: Json, choice: Choice) -> Note:
        generation = capture["generation_token_ids"]
        # An engine reports `tool_calls` even for a reply that ran out of tokens after them.
        ran_out = choice.finish_reason == "tool_calls" and len(generation) == max_tokens_of(self.request)
        return Note(
            sequence=sequence_digest(capture["prompt_token_ids"], generation),
            reasoning=reasoning_digest(choice.message),
            steering=steering_of(self.request),
            is_cut=choice.finish_reason in _CUTS or isinstance(choice.stopped_at, str) or ran_out,
        )
