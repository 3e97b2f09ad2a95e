"""Which of a rollout's calls an echo stands for, by the notes on their captures."""

from dataclasses import dataclass, field

from pydantic import BaseModel, ValidationError

from rollstitch.capture.continuation.fingerprint import VERSION, after_reply, calls_digest, reasoning_digest
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.engines.message import Message
from rollstitch.records.capture import Capture, Event

METADATA_KEY = "continuation"
_CALL_BYTES = 1024


class Note(BaseModel):
    """What a capture's metadata says of it to the call that continues it. Its texts are digests, but for two."""

    sequence: str  # its prompt and generation; empty if it is no parent, though an echo may be of its tool calls
    reasoning: str | None = None
    calls: str | None = None
    deferred: str | None = None
    steering: str  # as JSON
    is_cut: bool  # it was stopped before it ended its turn
    resumable_at: int | None = None  # the length of its text, if the model could write on from its last token
    unseen_stop: str = ""  # a stop string that is in its tokens, and not in its text
    resumes: str | None = None  # the sequence of the cut reply that it wrote on from


Notes = dict[str, Note]  # by call, oldest first


@dataclass(slots=True)
class Index:
    """Of one attempt of a rollout."""

    size: int = 1
    notes: dict[str, Notes] = field(default_factory=dict)  # by fingerprint
    cut_lengths: dict[str | None, set[int]] = field(default_factory=dict)  # of resumable texts, by their context
    set_aside: set[str | None] = field(default_factory=set)  # cancelled, lost, in conflict or no parent

    def add(self, record: Capture | Event) -> None:
        if isinstance(record, Event):
            if record.kind != "begin":
                self.set_aside.add(record.model_call_id)
                self.size += 1
        elif record.continuation_fingerprint and (note := _note_on(record)):
            self.notes.setdefault(record.continuation_fingerprint, {})[record.model_call_id] = note
            if not note.sequence:
                self.set_aside.add(record.model_call_id)
            if note.resumable_at is not None:
                self.cut_lengths.setdefault(record.continuation_context_digest, set()).add(note.resumable_at)
            # It holds the agent's whole response_format and stop string.
            self.size += 1 + (len(note.steering) + len(note.unseen_stop)) // _CALL_BYTES

    def what_was_written(self, fingerprint: str, echo: Message) -> object:
        """The same however an agent rewrites the tool calls of a reply that was sampled here."""
        written = {note.calls for note in self._echoed(fingerprint, echo).values()}
        if len(written) == 1:
            return written.pop(), None
        return calls_digest(echo), None if written else reasoning_digest(echo)

    def match(self, fingerprint: str, echo: Message) -> tuple[str, Note]:
        if (found := self._one_of(notes := self._echoed(fingerprint, echo))) is None:
            raise NotContinued(Outcome.NO_MATCH)
        if any(note.calls != found[1].calls for note in notes.values()):  # it may be a rewrite of one set aside
            raise NotContinued(Outcome.AMBIGUOUS)
        return found

    def resumed(self, context: str, prefill: Message) -> tuple[str, Note, str] | None:
        """The cut reply that a prefill starts with, and the text that the agent has added to it."""
        text = "".join(prefill.text)
        for length in sorted(self.cut_lengths.get(context, ()), reverse=True):
            start, added = Message([text[:length]], prefill.reasoning), text[length:]
            if added and not text[:length].strip():  # it was cut in its reasoning, where this text does not belong
                continue
            notes = {
                call_id: note
                for call_id, note in self._echoed(after_reply(context, start), start).items()
                if note.resumable_at == length and added.startswith(note.unseen_stop)
            }
            if found := self._one_of(notes):
                return *found, added.removeprefix(found[1].unseen_stop)
        return None

    def _echoed(self, fingerprint: str, echo: Message) -> Notes:
        reasoning = reasoning_digest(echo)
        notes = self.notes.get(fingerprint, {})
        notes = {call_id: note for call_id, note in notes.items() if reasoning in (None, note.reasoning)}
        if len(notes) < 2 or not echo.tool_calls:
            return notes
        # Numbered ids are the same in a retry or a fork, so only the arguments can tell these replies apart.
        calls = calls_digest(echo)
        unchanged = {call_id: note for call_id, note in notes.items() if note.calls == calls}
        return unchanged or notes

    def _one_of(self, notes: Notes) -> tuple[str, Note] | None:
        kept = [(call_id, note) for call_id, note in notes.items() if call_id not in self.set_aside]
        # A resumption that adds no text has the fingerprint of the reply that it resumed.
        resumed = {note.resumes for _, note in kept}
        kept = [(call_id, note) for call_id, note in kept if note.sequence not in resumed]
        if len({note.sequence for _, note in kept}) > 1:
            raise NotContinued(Outcome.AMBIGUOUS)
        return kept[-1] if kept else None


def _note_on(capture: Capture) -> Note | None:
    if capture.fingerprint_version != VERSION or not len(capture.generation_token_ids):
        return None
    try:
        return Note.model_validate((capture.metadata or {}).get(METADATA_KEY))
    except ValidationError:
        return None
