"""Holds a rollout's calls to its settings, in the writer.

A call is held to the sampling that was in force when its first record arrived, which its ``begin`` keeps, with the
weight version. So a change of the settings masks no call that is under way, and the records reach the same verdict in
any store.
"""

from rollstitch.ledger.arrival import Admissible, Arrival
from rollstitch.ledger.ledger import Ledger, NeedsWholeLog
from rollstitch.records.capture import Event
from rollstitch.records.settings import CallSettings, RunSettings, departure
from rollstitch.service.rollout import Rollout
from rollstitch.wire.arrays import TOKEN_BYTES


def admit_under(settings: RunSettings, rollout: Rollout, record: Admissible) -> bool:
    """As `Ledger.admit`."""
    head, ledger, call_id = rollout.existing(), rollout.ledger, record.model_call_id or ""
    if head.state != "open":
        return ledger.admit(record)
    if head.spent is None and (settings.max_calls or settings.max_total_tokens):
        head.spent = _spent_so_far(ledger)
        rollout.save_head()
    before = _spent_on(ledger, call_id)
    if call_id in ledger.notes["begin"] or ledger.captured(call_id):
        is_new = ledger.admit(record)
    else:
        is_new = _admit_first(settings, ledger, record)
    if head.spent is not None and (after := _spent_on(ledger, call_id)) != before:
        head.spent = [total + now - then for total, now, then in zip(head.spent, after, before, strict=True)]
        rollout.save_head()
    return is_new


def settings_of(call_id: str, settings: RunSettings, rollout: Rollout) -> CallSettings:
    """For a call that has begun."""
    ledger, exhausted = rollout.ledger, None
    if spent := rollout.existing().spent:
        calls, tokens = (total - own for total, own in zip(spent, _spent_on(ledger, call_id), strict=True))
        if settings.max_calls and calls >= settings.max_calls:
            exhausted = f"the rollout has made its max_calls of {settings.max_calls}"
        elif settings.max_total_tokens and tokens >= settings.max_total_tokens:
            exhausted = f"the rollout has used its max_total_tokens of {settings.max_total_tokens}"
    begin = ledger.notes["begin"].get(call_id)
    held = begin.fields if begin else {}
    version = held.get("weight_version")
    return CallSettings(0, held.get("sampling"), settings.model, settings.side_calls, exhausted, version)


def _admit_first(settings: RunSettings, ledger: Ledger, record: Admissible) -> bool:
    policy = settings.sampling or None
    if isinstance(record, Event) and record.kind == "begin":
        # One with a reason stands for a call that ran some time ago.
        in_force = {"sampling": policy, "weight_version": None if record.reason else settings.weight_version}
        unstated = {name: value for name, value in in_force.items() if getattr(record, name) is None}
        return ledger.admit(record.model_copy(update=unstated))
    is_new = ledger.admit(record)
    if policy and isinstance(record, Arrival) and departure(policy, record.fields, record.generated):
        ids = {"rollout_id": record.rollout_id, "model_call_id": record.model_call_id}
        ledger.admit(Event.model_validate(ids | {"kind": "begin", "sampling": policy}))
    return is_new


def _spent_so_far(ledger: Ledger) -> list[int]:
    if ledger.start:
        raise NeedsWholeLog
    each = [_spent_on(ledger, call_id) for call_id in {*ledger.calls, *ledger.unplaced, *ledger.notes["begin"]}]
    return [sum(calls for calls, _ in each), sum(tokens for _, tokens in each)]


def _spent_on(ledger: Ledger, call_id: str) -> tuple[int, int]:
    """Calls, and tokens: all that it generated, and those of its prompt that no counted call had."""
    if call := ledger.stored_call(call_id):
        if call.fields.get("side_call"):
            return 0, 0
        if call_id not in ledger.calls:  # a delta whose base has yet to arrive
            return 1, len(call.tail) // TOKEN_BYTES
        return 1, max(call.prompt_length - (call.task_prefix or 0), 0) + call.generated
    begin = ledger.notes["begin"].get(call_id)
    is_under_way = begin is not None and not begin.fields.get("side_call") and call_id not in ledger.notes["cancel"]
    return int(is_under_way), 0
