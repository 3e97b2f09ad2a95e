"""The public record: all that is known of a rollout but its arrays. It is written at the seal, and outlives them."""

from typing import Any

from rollstitch.assembly.reasons import reason
from rollstitch.assembly.verdict import Verdict, judge
from rollstitch.ledger import log
from rollstitch.ledger.head import Head
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.tree import digest_text, extend_digest
from rollstitch.records.replies import CallRecord, PublicRecord, Refusal, Summary
from rollstitch.records.requests import Facts
from rollstitch.records.trajectory import Break, CallOutcome, MaskReason, Metrics
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import Key

_PUBLIC_FACTS = (
    *("group_id", "task_id", "metadata", "reward"),
    *("terminal_call_id", "terminal_response_id", "expected_calls", "exclude"),
)


def publish(rollout: Rollout, verdict: Verdict | None = None) -> None:
    """Records the verdict under the first seal's view, judging again unless it is given."""
    head = rollout.existing()
    verdict = verdict or judge(rollout.ledger, Facts(**head.facts), head.view, head.excluded)
    if head.late_reasons:
        verdict = verdict.masked([MaskReason(*late) for late in head.late_reasons])
    note_verdict(head, verdict)
    rollout.save_head(details_of(verdict, rollout.ledger))


def note_verdict(head: Head, verdict: Verdict) -> None:
    head.mask_codes = [why.code for why in verdict.reasons]
    head.ending = verdict.ending
    head.metrics = list(vars(verdict.metrics).values())


def details_of(verdict: Verdict, ledger: Ledger) -> bytes:
    """The record's long parts, as rows in the field order of their types."""
    refusals = [(note.id, note.fields["code"], note.fields["detail"]) for _, note in sorted(ledger.refusals.items())]
    steps = _steps(verdict)
    return log.checksummed(
        [
            [list(vars(why).values()) for why in verdict.reasons],
            [_call_row(outcome, ledger, steps.get(outcome.model_call_id)) for outcome in verdict.calls],
            [list(vars(each).values()) for each in verdict.breaks],
            refusals,
        ]
    )


def _steps(verdict: Verdict) -> dict[str, int]:
    """Outcomes come parents first. A call that was set aside, or has several possible parents, follows the earliest."""
    steps: dict[str, int] = {}
    for outcome in verdict.calls:
        if outcome.parent_call_id is not None:
            steps[outcome.model_call_id] = steps[outcome.parent_call_id] + 1
        elif call := verdict.captured.get(outcome.model_call_id):
            parents = verdict.forest.linker.inferred_parents(call) if steps else ()
            steps[call.id] = min(steps[parent.id] for parent in parents) + 1 if parents else 0
    return steps


def _call_row(outcome: CallOutcome, ledger: Ledger, step: int | None) -> tuple[Any, ...]:
    call_id = outcome.model_call_id
    digest = prompt = generated = None
    if call := ledger.calls.get(call_id):
        fields, digest, prompt, generated = call.fields, call.prompt_digest, call.prompt_length, call.generated
        if fields.get("media"):
            digest = extend_digest(digest or 0, repr(call.media).encode())
    elif copies := ledger.unplaced.get(call_id):
        fields, generated = copies[0].fields, copies[0].generated
    else:
        notes = (ledger.notes[kind].get(call_id) for kind in ("lost", "cancel", "begin"))
        fields = {name: value for note in notes if note for name, value in note.fields.items()}
    get = fields.get
    spans = get("weight_versions")
    return (
        call_id,
        outcome.parent_call_id,
        outcome.disposition,
        digest,
        prompt,
        generated,
        get("model"),
        list(dict.fromkeys(span["version"] for span in spans)) if spans else (),
        get("finish_reason"),
        get("source"),
        get("created_at"),
        get("metadata"),
        step,
    )


def summary_of(key: Key, head: Head) -> Summary:
    return Summary(
        run=key.run,
        rollout_id=key.rollout_id,
        attempt=head.attempt,
        state=head.state,
        snapshot_id=head.snapshot_id,
        version=head.version,
        created_at=head.opened / 1e6,
        sealed_at=head.sealed_at,
        retired_at=head.retired_at,
        mode=head.mode,
        ending=head.ending,
        mask_sample=bool(head.mask_codes) if head.metrics or head.damaged else None,
        mask_codes=head.mask_codes,
        metrics=Metrics(*head.metrics) if head.metrics else None,
        **{name: head.facts.get(name) for name in _PUBLIC_FACTS},
    )


def public_record(key: Key, head: Head, details: bytes | None) -> PublicRecord:
    summary = summary_of(key, head)
    try:
        reasons, calls, breaks, refusals = log.verified(details or b"")
    except log.Corrupt:
        summary.mask_sample, summary.mask_codes, summary.ending = True, ["store_corrupt"], None
        return PublicRecord(**vars(summary), mask_reasons=[reason("store_corrupt")], calls=[], breaks=[], refusals=[])
    for row in calls:
        row[3] = None if row[3] is None else digest_text(row[3])
    return PublicRecord(
        **vars(summary),
        mask_reasons=[MaskReason(*row) for row in reasons],
        calls=[CallRecord(*row) for row in calls],
        breaks=[Break(*row) for row in breaks],
        refusals=[Refusal(*row) for row in refusals],
    )
