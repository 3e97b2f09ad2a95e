"""What continuation decided for one call, and what its captures then say of it.

A parent is stated only if the engine reports the very prompt that was planned.
"""

from dataclasses import dataclass, field

import numpy as np

from rollstitch.capture.continuation.fingerprint import VERSION, after_reply, reasoning_digest, steering_of
from rollstitch.capture.continuation.lineage import METADATA_KEY, Note, sequence_digest
from rollstitch.capture.continuation.outcomes import CALLS, Outcome
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.fields import Json
from rollstitch.records.endings import ending_of_reply


@dataclass(slots=True)
class Plan:
    request: Json
    outcome: Outcome
    context: str | None = None  # the request's fingerprint; None if nothing may continue this call
    parent_call_id: str | None = None
    prompt: list[int] | None = None
    added: Json = field(default_factory=dict)  # to the engine's request

    def mark(self, captures: list[Json]) -> None:
        outcome, parent_call_id = self.outcome, self.parent_call_id
        if self.prompt is not None and not np.array_equal(captures[0]["prompt_token_ids"], self.prompt):
            outcome, parent_call_id = Outcome.IDS_IGNORED, None
        CALLS.labels(outcome).inc()
        for capture in captures:
            if parent_call_id is not None:
                capture["parent_call_id"] = parent_call_id
            capture["metadata"] = {METADATA_KEY: {"outcome": outcome.value}}

    def offer_as_parents(self, captures: list[Json], choices: list[Choice]) -> None:
        """Lets later calls continue these marked captures."""
        if self.context is None:
            return
        for capture, choice in zip(captures, choices, strict=True):
            capture["metadata"][METADATA_KEY] |= self._note(capture, choice).model_dump()
            capture["fingerprint_version"] = VERSION
            capture["continuation_fingerprint"] = after_reply(self.context, choice.message)
            capture["continuation_context_digest"] = self.context
            capture["continuation_context_len"] = len(self.request["messages"])

    def _note(self, capture: Json, choice: Choice) -> Note:
        generation = capture["generation_token_ids"]
        ending = ending_of_reply(choice.finish_reason, len(generation), capture["sampling"])
        return Note(
            sequence=sequence_digest(capture["prompt_token_ids"], generation),
            reasoning=reasoning_digest(choice.message),
            steering=steering_of(self.request),
            is_cut=ending != "completed" or isinstance(choice.stopped_at, str),
        )
