"""Decides what trains, or why nothing does. It reads only the log's entries, never a payload."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter

from msgspec import Struct, structs

from rollstitch.assembly.annotations import Annotations, annotations_in, of_wrong_length
from rollstitch.assembly.breaks import find_breaks
from rollstitch.assembly.chains import Chains, chains_of
from rollstitch.assembly.ending import ending_of, unanswered
from rollstitch.assembly.link import Forest, link
from rollstitch.assembly.objections import ambiguous_parent, more_than_one_chain, nothing_to_train, quarantines
from rollstitch.assembly.reasons import captured_count, gaps, merged, missing_required, reason, unfinished
from rollstitch.assembly.resumption import resumed, was_cut_off
from rollstitch.assembly.retries import Fate, resolve_retries
from rollstitch.assembly.terminal import find_terminal, named_calls, names_terminal
from rollstitch.assembly.versions import Begun, begun_under, oldest_and_newest, spans_of
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call, Note
from rollstitch.records.endings import Ending
from rollstitch.records.requests import Facts, Mode, View
from rollstitch.records.settings import departure
from rollstitch.records.trajectory import Break, CallOutcome, Disposition, MaskReason, Metrics

_PARENTS_FIRST = attrgetter("prompt_length", "id")
logger = logging.getLogger(__name__)


class Verdict(Struct):
    view: View
    reasons: list[MaskReason]
    metrics: Metrics
    calls: list[CallOutcome]
    breaks: list[Break]
    plans: list[list[Call]]  # for each sample, the calls that train in it; none if masked
    forest: Forest
    captured: dict[str, Call]
    begun: Begun
    annotations: Annotations
    terminal: Call | None = None  # the call that was named, even if it is empty
    ending: Ending | None = None
    versions: tuple[int | None, int | None] = (None, None)  # the oldest and newest weights of what trains
    without_teacher: Sequence[str] = ()  # calls that would train, but lack the teacher's logprobs that it requires

    @property
    def training(self) -> list[Call]:
        return [call for plan in self.plans for call in plan]

    def masked(self, reasons: list[MaskReason]) -> "Verdict":
        """The same verdict with more reasons, found while its samples were built."""
        calls = [replace(c, disposition="not_selected") if c.disposition == "trained" else c for c in self.calls]
        metrics = replace(self.metrics, generated_tokens_delivered=0, delivered_fraction=0.0)
        reasons = merged(self.reasons + reasons)
        return structs.replace(
            self, reasons=reasons, metrics=metrics, calls=calls, plans=[], ending=None, versions=(None, None)
        )


def judge(ledger: Ledger, facts: Facts, view: View, excluded: Collection[str] = ()) -> Verdict:
    try:
        return _judge(ledger, facts, view, excluded)
    except Exception:
        logger.exception("unsafe projection")
        return refusal(view, reason("unsafe_projection"))


def refusal(view: View, why: MaskReason) -> Verdict:
    """The verdict on a rollout that could not be looked at."""
    return Verdict(view, [why], Metrics(), [], [], [], link([], [], {}), {}, {}, Annotations({}, {}))


def _judge(ledger: Ledger, facts: Facts, view: View, excluded: Collection[str]) -> Verdict:
    ordered = sorted(ledger.calls.values(), key=_PARENTS_FIRST)
    set_aside, kept_in_part = _set_aside(ordered, ledger.notes["cancel"], set(excluded))
    active = [call for call in ordered if call not in set_aside] if set_aside else ordered
    empty = [call for call, why in set_aside.items() if why == "empty"]
    forest = link(active, empty, ledger.calls)

    reasons = gaps(ledger, facts)
    if kept_in_part:
        reasons.append(reason("reply_kept_in_part", (call.id for call in kept_in_part)))
    if ordered and not active and not ledger.unplaced:
        reasons.append(nothing_to_train(set(set_aside.values())))
    terminal = find_terminal(ledger, facts, forest, set_aside)
    if isinstance(terminal, MaskReason):
        reasons.append(terminal)
        terminal = None
    named = named_calls(ledger, facts)[0] if terminal else None
    dropped, doubts = resolve_retries(forest, empty, terminal)
    if terminal in dropped:
        reasons.append(ambiguous_parent(forest.path_to(terminal)))
        terminal = None
    idle = _leading_to_none_of(view.train_models, forest, dropped, terminal) if view.train_models else ()
    chains = chains_of(forest, {*dropped, *idle} if idle else dropped, terminal)
    is_one_chain = len(chains.owned) == 1 and len(chains.owned[0]) == len(active)
    breaks = [] if is_one_chain else find_breaks(forest)

    if dropped and (view.mode == "single" or (view.mode != "terminal" and terminal is None)):
        reasons += quarantines(dropped, doubts, terminal is not None)
    if view.mode == "single" and not is_one_chain:
        reasons += more_than_one_chain(forest, chains, breaks)
    if view.mode == "terminal" and not names_terminal(facts):
        reasons.append(reason("terminal_not_found", (), "mode terminal needs terminal_call_id or terminal_response_id"))
    plans = _plans(view.mode, chains, terminal)
    if view.train_models and (plans or idle) and not (plans := _of_models(plans, view.train_models)):
        detail = "no call that would train is of one of train_models; spell them as the calls' model field does"
        reasons.append(reason("no_trainable_generation", (), detail))
    begun, annotations = begun_under(ledger.notes["begin"]), annotations_in(ledger)
    lacking = _lacking(plans, view, begun, annotations)
    reasons += [missing_required(name, call_ids) for name, call_ids in lacking.items()]
    reasons += _forced(plans) + _sampled_otherwise(plans, ledger.notes["begin"])
    if annotations.teacher_logprobs:
        reasons += of_wrong_length(ordered, annotations)
    if reasons:
        plans = []
    outcomes = _outcomes(ledger, ordered, forest, set_aside, dropped, plans)
    metrics = _metrics(ledger, outcomes, forest, chains, plans)
    verdict = Verdict(view, merged(reasons), metrics, outcomes, breaks, plans, forest, ledger.calls, begun, annotations)
    verdict.terminal, verdict.without_teacher = named, lacking.get("teacher_logprobs", ())
    if plans:
        verdict.versions = oldest_and_newest(verdict.training, begun)
        cancels = unanswered(ledger, set_aside, set(excluded)) if ledger.notes["cancel"] else []
        verdict.ending = ending_of(cancels, forest, set_aside, [chain[-1] for chain in chains.owned], named)
    return verdict


def _set_aside(
    calls: list[Call], cancelled: dict[str, Note], excluded: set[str]
) -> tuple[dict[Call, Disposition], list[Call]]:
    """Also the cancelled replies that the agent kept a part of. One that it kept whole is not set aside."""
    set_aside: dict[Call, Disposition] = {}
    for call in calls:
        if call.id in cancelled:
            set_aside[call] = "cancelled"
        elif call.id in excluded or call.fields.get("side_call"):
            set_aside[call] = "side_call"
        elif not call.generated:
            # An empty reply's sequence equals its prompt, so it would pass for its own retry's parent.
            set_aside[call] = "empty"
    cut_off = [
        call
        for call, why in set_aside.items()
        if why == "cancelled"
        and was_cut_off(call, cancelled[call.id])
        and not (call.id in excluded or call.fields.get("side_call"))
    ]
    if not cut_off:
        return set_aside, []
    whole, in_part = resumed(cut_off, [call for call in calls if call not in set_aside])
    for call in whole:
        del set_aside[call]
    return set_aside, in_part


def _plans(mode: Mode, chains: Chains, terminal: Call | None) -> list[list[Call]]:
    if mode == "terminal":
        return chains.owned[:1] if terminal else []
    if mode == "per_request":
        return [[call] for chain in chains.owned for call in chain]
    return chains.owned


def _leading_to_none_of(
    models: list[str], forest: Forest, dropped: dict[Call, Fate], terminal: Call | None
) -> set[Call]:
    """The calls that are neither of these models nor context for one that is, such as a simulated user's own chat."""
    needed = {terminal}
    for call in reversed(forest.calls):
        if call in needed or (call not in dropped and call.fields.get("model") in models):
            needed |= {call, forest.parent.get(call)}
    return set(forest.calls) - needed


def _of_models(plans: list[list[Call]], models: list[str]) -> list[list[Call]]:
    return [own for plan in plans if (own := [call for call in plan if call.fields.get("model") in models])]


def _lacking(plans: list[list[Call]], view: View, begun: Begun, annotations: Annotations) -> dict[str, list[str]]:
    """For each required field, the calls without it."""
    return {
        name: call_ids
        for name in sorted(set(view.require))
        if (call_ids := [call.id for plan in plans for call in plan if not _has(call, name, begun, annotations)])
    }


def _has(call: Call, name: str, begun: Begun, annotations: Annotations) -> bool:
    if name == "teacher_logprobs":
        return call.id in annotations.teacher_logprobs
    if name != "weight_versions":
        return name in call.carried
    return sum(span["end"] - span["start"] for span in spans_of(call, begun)) == call.generated


def _forced(plans: list[list[Call]]) -> list[MaskReason]:
    forced = {
        call.id: settings
        for plan in plans
        for call in plan
        if "sampling" in call.fields and (settings := (call.fields["sampling"] or {}).get("forced_by"))
    }
    if not forced:
        return []
    names = ", ".join(sorted(set().union(*forced.values()))[:8])
    detail = f"the engine may have chosen tokens of these calls for the model; sample without {names}"
    return [reason("forced_tokens", forced, detail)]


def _sampled_otherwise(plans: list[list[Call]], begins: dict[str, Note]) -> list[MaskReason]:
    policies = {call_id: note.fields["sampling"] for call_id, note in begins.items() if "sampling" in note.fields}
    held = [call for plan in plans for call in plan if call.id in policies] if policies else []
    found = {call.id: how for call in held if (how := departure(policies[call.id], call.fields, call.generated))}
    if not found:
        return []
    detail = f"a call was sampled with {min(found.values())}; sample as the run's settings say, or flag it a side call"
    return [reason("sampling_mismatch", found, detail)]


def _outcomes(
    ledger: Ledger,
    ordered: list[Call],
    forest: Forest,
    set_aside: dict[Call, Disposition],
    dropped: dict[Call, Fate],
    plans: list[list[Call]],
) -> list[CallOutcome]:
    dispositions: dict[Call, Disposition] = {call: "trained" for plan in plans for call in plan}
    for call, fate in dropped.items():
        dispositions[call] = "abandoned_retry" if fate == "abandoned_retry" else "quarantined"
    dispositions |= set_aside
    parents = forest.parent
    outcomes = [
        CallOutcome(call.id, parents[call].id if call in parents else None, dispositions.get(call, "not_selected"))
        for call in ordered
    ]
    notes = ledger.notes
    mentioned = {
        *notes["begin"],
        *notes["cancel"],
        *notes["lost"],
        *ledger.unplaced,
        *(key[0] for key in ledger.refusals),
    }
    uncaptured = [call_id for call_id in mentioned if call_id and call_id not in ledger.calls]
    owed = {*notes["lost"], *unfinished(ledger)} if uncaptured else ()
    for call_id in sorted(uncaptured):
        is_cancelled = call_id in notes["cancel"] and call_id not in owed and call_id not in ledger.unplaced
        outcomes.append(CallOutcome(call_id, None, "cancelled" if is_cancelled else "missing"))
    return outcomes


def _metrics(
    ledger: Ledger, outcomes: list[CallOutcome], forest: Forest, chains: Chains, plans: list[list[Call]]
) -> Metrics:
    dispositions = [outcome.disposition for outcome in outcomes]
    captured = sum([call.generated for call in ledger.calls.values()])
    captured += sum(copies[0].generated for call_id, copies in ledger.unplaced.items() if call_id not in ledger.calls)
    delivered = sum([call.generated for plan in plans for call in plan])
    return Metrics(
        n_calls=captured_count(ledger),
        roots=len(chains.roots),
        chains=len(chains.owned),
        quarantined_calls=dispositions.count("quarantined"),
        empty_generation_calls=dispositions.count("empty"),
        side_calls=dispositions.count("side_call"),
        parent_link_failures=forest.link_failures,
        generated_tokens_captured=captured,
        generated_tokens_delivered=delivered,
        delivered_fraction=delivered / captured if captured else 0.0,
    )
