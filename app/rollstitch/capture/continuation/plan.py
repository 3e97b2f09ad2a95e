"""What continuation decided for one call, and what its captures then say of it.

A parent is stated only if the engine reports a prompt that continues it.
"""

from dataclasses import dataclass, field

import numpy as np

from rollstitch.capture.continuation.fingerprint import (
    VERSION,
    after_reply,
    calls_digest,
    deferred_digest,
    reasoning_digest,
    steering_of,
)
from rollstitch.capture.continuation.index import METADATA_KEY, Note
from rollstitch.capture.continuation.lineage import Lineage, Parent
from rollstitch.capture.continuation.outcomes import CALLS, Outcome
from rollstitch.capture.engines.media import is_same_when_sent_again
from rollstitch.capture.engines.message import Message
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.fields import Json
from rollstitch.records.endings import ending_of_reply
from rollstitch.wire.arrays import Array

_CONTINUED = (Outcome.UNCHANGED, Outcome.SPLICED)
_NO_PARENTS = (Outcome.SIDE_CALL, Outcome.UNSUPPORTED_REQUEST)


@dataclass(slots=True)
class Plan:
    request: Json
    outcome: Outcome
    lineage: Lineage
    context: str | None = None  # the fingerprint of the chat before the reply
    prefill: Message | None = None  # the start of the reply, where the request has it
    parent: Parent | None = None  # the call that the chat echoes, whether or not it can be continued
    resumes_parent: bool = False
    prompt: Array | None = None  # the one that will run, if it is known
    added: Json = field(default_factory=dict)  # to the engine's request

    def mark(self, captures: list[Json]) -> None:
        ran = captures[0]["prompt_token_ids"]
        if self.outcome is Outcome.MEDIA:
            if self.parent and self.parent.starts(ran) and is_same_when_sent_again(self.request):
                self.outcome = Outcome.UNCHANGED
        elif self.outcome in _CONTINUED and (self.prompt is None or not np.array_equal(ran, self.prompt)):
            self.outcome = Outcome.IDS_IGNORED
        CALLS.labels(self.outcome).inc()
        for capture in captures:
            if parent := self._continued:
                capture["parent_call_id"] = parent.call_id
            capture["metadata"] = {METADATA_KEY: {"outcome": self.outcome.value}}

    def note(self, captures: list[Json], choices: list[Choice], is_whole: bool = True) -> None:
        """Lets later calls continue these marked captures, or at least not take their tool calls for another's."""
        if self.context is None:
            return
        start = self.prefill or Message()
        for capture, choice in zip(captures, choices, strict=True):
            said = choice.message
            reply = Message(start.text + said.text, start.reasoning + said.reasoning, tool_calls=said.tool_calls)
            if is_whole and self.outcome not in _NO_PARENTS:
                note = self._as_parent(capture, choice, reply)
            elif calls := calls_digest(reply):
                note = Note(sequence="", reasoning=reasoning_digest(reply), calls=calls, steering="", is_cut=False)
            else:
                continue
            capture["metadata"][METADATA_KEY] |= note.model_dump(exclude_defaults=True)
            capture["fingerprint_version"] = VERSION
            capture["continuation_fingerprint"] = after_reply(self.context, reply)
            capture["continuation_context_digest"] = self.context
            capture["continuation_context_len"] = len(self.request["messages"]) - (self.prefill is not None)

    @property
    def _continued(self) -> Parent | None:
        return self.parent if self.outcome in _CONTINUED else None

    def _as_parent(self, capture: Json, choice: Choice, reply: Message) -> Note:
        generation, stop, parent = capture["generation_token_ids"], choice.stopped_at, self._continued
        ending = ending_of_reply(choice.finish_reason, len(generation), capture["sampling"])
        note = Note(
            sequence=self.lineage.keep(capture["prompt_token_ids"], generation, parent),
            reasoning=reasoning_digest(reply),
            calls=calls_digest(reply),
            deferred=deferred_digest(self.request),
            steering=steering_of(self.request),
            is_cut=ending != "completed" or isinstance(stop, str),
            resumes=parent.note.sequence if parent and self.resumes_parent else None,
        )
        if reply.tool_calls:
            return note
        if note.is_cut:
            text = "".join(reply.text)
            note.resumable_at = len(text)
            if isinstance(stop, str) and not text.endswith(stop):
                note.unseen_stop = stop
        # The agent's own stop token may be any, so nothing says that it ends a turn.
        note.is_cut |= stop in (self.request.get("stop_token_ids") or ())
        return note
