"""The public record: all that is known of a rollout but its arrays. It is written at the seal, and outlives them."""

from xxhash import xxh3_64_intdigest

from rollstitch.assembly.reasons import reason
from rollstitch.assembly.verdict import Verdict
from rollstitch.ledger import rows
from rollstitch.ledger.head import Head
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.tree import digest_text, extend_digest
from rollstitch.records.replies import CallRecord, EarlierAttempts, PublicRecord, Refusal, Summary
from rollstitch.records.requests import FIXED_FACTS, View
from rollstitch.records.trajectory import Break, CallOutcome, MaskReason, Metrics, Trajectory
from rollstitch.store.protocol import Key

_PUBLIC_FACTS = ("group_id", "task_id", "metadata", "reward", "rewards", *FIXED_FACTS)


def published(head: Head, verdict: Verdict, ledger: Ledger) -> bytes:
    """Notes the verdict in the head, and returns the record's long parts as they are stored."""
    head.mask_codes, head.metrics = [why.code for why in verdict.reasons], rows.METRICS.row_of(verdict.metrics)
    head.ending, head.is_stale = verdict.ending, False
    head.versions, head.sample_tokens = verdict.versions, sum([plan[-1].length for plan in verdict.plans])
    # Drawn by lot, so that in whatever order they are annotated, it is judged again only about log n times.
    head.awaited_call = min(
        verdict.without_teacher, key=lambda call_id: xxh3_64_intdigest(call_id.encode()), default=None
    )
    steps, excluded = _steps(verdict), set(head.excluded or ())
    refusals = [
        rows.REFUSAL.row(model_call_id=note.id, code=note.fields["code"], detail=note.fields["detail"])
        for _, note in sorted(ledger.refusals.items())
    ]
    return rows.checksummed(
        rows.RECORD.row(
            mask_reasons=list(map(rows.MASK_REASON.row_of, verdict.reasons)),
            calls=[
                _call_row(outcome, ledger, verdict, steps.get(outcome.model_call_id), excluded)
                for outcome in verdict.calls
            ],
            breaks=list(map(rows.BREAK.row_of, verdict.breaks)),
            refusals=refusals,
        )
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


def _call_row(outcome: CallOutcome, ledger: Ledger, verdict: Verdict, step: int | None, excluded: set[str]) -> object:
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
    versions = [span["version"] for span in fields.get("weight_versions") or ()]
    if not versions and call_id in verdict.begun:
        versions = [verdict.begun[call_id]]
    return rows.CALL.row(
        model_call_id=call_id,
        parent_call_id=outcome.parent_call_id,
        disposition=outcome.disposition,
        prompt_digest=digest,
        prompt_tokens=prompt,
        generated_tokens=generated,
        model=fields.get("model"),
        weight_versions=list(dict.fromkeys(versions)),
        finish_reason=fields.get("finish_reason"),
        source=fields.get("source"),
        created_at=fields.get("created_at"),
        metadata=fields.get("metadata"),
        step=step,
        is_cancelled_side_call=outcome.disposition == "cancelled"
        and (call_id in excluded or bool(fields.get("side_call"))),
        is_terminal=call is not None and call is verdict.terminal,
    )


def summary_of(key: Key, head: Head) -> Summary:
    oldest, newest = (None, None) if head.mask_codes else head.versions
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
        ending=None if head.mask_codes else head.ending,
        mask_sample=bool(head.mask_codes) if head.metrics or head.mask_codes else None,
        mask_codes=head.mask_codes,
        metrics=Metrics(**rows.METRICS.named(head.metrics)) if head.metrics else None,
        min_weight_version=oldest,
        max_weight_version=newest,
        step=head.step,
        trained=head.trained,
        drop_cause=head.drop_cause,
        **{name: head.facts.get(name) for name in _PUBLIC_FACTS},
    )


def public_record(key: Key, head: Head, stored: bytes | None) -> PublicRecord:
    summary = summary_of(key, head)
    try:
        parts = rows.RECORD.named(rows.verified(stored or b""))
    except rows.Corrupt:
        summary.mask_sample, summary.mask_codes, summary.ending = True, ["store_corrupt"], None
        summary.min_weight_version = summary.max_weight_version = None
        return PublicRecord(**vars(summary), mask_reasons=[reason("store_corrupt")], calls=[], breaks=[], refusals=[])
    return PublicRecord(
        **vars(summary),
        mask_reasons=[MaskReason(**rows.MASK_REASON.named(row)) for row in parts["mask_reasons"]],
        calls=[_call_record(row, summary.terminal_call_id) for row in parts["calls"]],
        breaks=[Break(**rows.BREAK.named(row)) for row in parts["breaks"]],
        refusals=[Refusal(**rows.REFUSAL.named(row)) for row in parts["refusals"]],
        earlier_attempts=[EarlierAttempts(*row) for row in head.earlier_attempts()],
    )


def trajectory_without_samples(record: PublicRecord, view: View) -> Trajectory:
    known = {name: value for name, value in vars(record).items() if name in Trajectory.__dataclass_fields__}
    known["calls"] = [CallOutcome(call.model_call_id, call.parent_call_id, call.disposition) for call in record.calls]
    return Trajectory(**known, advantage=None, samples=[], require=view.require, train_models=view.train_models)


def _call_record(row: rows.Cells, terminal_call_id: str | None) -> CallRecord:
    fields = rows.CALL.named(row)
    if fields["prompt_digest"] is not None:
        fields["prompt_digest"] = digest_text(fields["prompt_digest"])
    fields.setdefault("is_terminal", fields["model_call_id"] == terminal_call_id)  # an older row lacks it
    return CallRecord(**fields)
