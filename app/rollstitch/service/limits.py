"""What one record, one rollout and one answer may come to. Each refusal names the setting that moves its limit."""

from dataclasses import dataclass

from rollstitch.assembly.verdict import Verdict
from rollstitch.errors import TooLarge
from rollstitch.ledger.arrival import Admissible, Arrival
from rollstitch.ledger.ledger import Ledger, NeedsWholeLog
from rollstitch.records.capture import Annotation, Capture, Event, Record

_ENTRIES_A_CALL = 6  # begin, refusal, capture, cancel and two annotated values


@dataclass(frozen=True, slots=True)
class Limits:
    max_context_tokens: int
    max_calls: int
    max_head_size: int
    max_route_bytes: int
    max_output_tokens: int

    def fault_in(self, record: Record) -> str | None:
        if isinstance(record, Capture):
            return self._fault_in_capture(record)
        teacher = record.teacher_logprobs if isinstance(record, Annotation) else None
        if teacher is not None and len(teacher) > self.max_context_tokens:
            return self._past("teacher_logprobs has", len(teacher), "entries", "max_context_tokens")
        return None

    def _fault_in_capture(self, capture: Capture) -> str | None:
        tokens = (capture.prompt_length or len(capture.prompt_token_ids)) + len(capture.generation_token_ids)
        if tokens > self.max_context_tokens:
            return self._past(
                "prompt_token_ids and generation_token_ids come to", tokens, "tokens", "max_context_tokens"
            )
        heads = capture.top_logprobs
        if heads and len(heads.ids) and (widest := int(heads.counts[heads.counts.argmax()])) > self.max_head_size:
            return self._past("top_logprobs has a row of", widest, "entries", "max_head_size")
        if capture.routed_experts and (width := capture.routed_experts.experts[:1].nbytes) > self.max_route_bytes:
            return self._past("routed_experts has rows of", width, "bytes", "max_route_bytes")
        return None

    def require_room(self, ledger: Ledger, record: Admissible) -> None:
        if ledger.length < self.max_calls:
            return
        if ledger.start:
            raise NeedsWholeLog
        adds_call = isinstance(record, Arrival) and not ledger.frozen and not ledger.captured(record.model_call_id)
        is_full = adds_call and len(ledger.calls) + len(ledger.unplaced) >= self.max_calls
        if is_full or ledger.length > _ENTRIES_A_CALL * self.max_calls:
            detail = f"the rollout is at its limit of {self.max_calls} calls; end it sooner, or raise --max-calls"
            # One loss stands for all that are turned away, so the log stops growing but cannot seal short.
            ledger.admit(Event(kind="lost", rollout_id=record.rollout_id or "", reason=detail))
            raise TooLarge("too_many_calls", detail)

    def require_deliverable(self, verdict: Verdict) -> None:
        """A few stored tokens can stand for a great many delivered ones."""
        if verdict.view.format == "response":
            self.require_expandable([call.length for call in verdict.training], "format=samples")
        else:
            self.require_expandable([plan[-1].length for plan in verdict.plans], "mode=terminal")

    def require_expandable(self, lengths: list[int], cure: str) -> None:
        if (longest := max(lengths, default=0)) > self.max_context_tokens:
            raise TooLarge(
                "too_large", self._past("a chain of deltas comes to", longest, "tokens", "max_context_tokens")
            )
        if (total := sum(lengths)) > self.max_output_tokens:
            detail = self._past("the answer would hold", total, "tokens", "max_output_tokens")
            raise TooLarge("too_large", f"{detail}, or ask for {cure}")

    def _past(self, subject: str, amount: int, unit: str, setting: str) -> str:
        flag = "--" + setting.replace("_", "-")
        return f"{subject} {amount} {unit}, past the limit of {getattr(self, setting)}; raise {flag}"
