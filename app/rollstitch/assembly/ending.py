"""How a rollout ended. An engine's label on the last reply that trains is only part of the evidence."""

from rollstitch.assembly.link import Forest
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call, Note
from rollstitch.records.endings import CUT_SHORT, Ending, ending_of_reply
from rollstitch.records.trajectory import Disposition


def ending_of(
    ledger: Ledger, forest: Forest, set_aside: dict[Call, Disposition], leaves: list[Call], named: Call | None
) -> Ending:
    """``leaves`` end the chains that train. ``named`` is the terminal as it was named, which may be empty."""
    last = [named] if named else _latest(leaves)
    if named is None:
        empty = [call for call, why in set_aside.items() if why == "empty"]
        last = _empty_sequels(forest, empty, last) or last
    endings = {_ending_of_call(call) for call in last}
    was_scored_as_final = named is not None and named.fields.get("finish_reason") == "stop"
    if not was_scored_as_final and (cancel := _cancel_after(ledger, set_aside, last)):
        endings.add(CUT_SHORT.get(cancel.fields.get("finish_reason"), "aborted"))
    return "aborted" if "aborted" in endings else "truncated" if "truncated" in endings else "completed"


def _finished(entry: Call | Note) -> float:
    return entry.fields.get("created_at") or 0.0


def _latest(calls: list[Call]) -> list[Call]:
    """Without a time on each, any of them may have been the last."""
    return [max(calls, key=_finished)] if all(map(_finished, calls)) else calls


def _ending_of_call(call: Call) -> Ending:
    return ending_of_reply(call.fields.get("finish_reason"), call.generated, call.fields.get("sampling"))


def _empty_sequels(forest: Forest, empty: list[Call], last: list[Call]) -> list[Call]:
    """The last of the empty replies that came after ``last``: they continue it, or their time says so."""
    ends, ended_at = set(last), max(map(_finished, last))
    sequels = [
        call
        for call in empty
        if 0 < ended_at < _finished(call) or not ends.isdisjoint(forest.linker.inferred_parents(call))
    ]
    return _latest(sequels) if sequels else []


def _cancel_after(ledger: Ledger, set_aside: dict[Call, Disposition], last: list[Call]) -> Note | None:
    """The agent asked once more, and got no reply."""
    ended_at = max(map(_finished, last))
    answered = {call.id for call in ledger.calls.values() if call not in set_aside}
    later = [
        note
        for note in ledger.notes["cancel"].values()
        if 0 < ended_at < _finished(note) and not note.fields.get("side_call") and note.id not in answered
    ]
    return max(later, key=lambda note: (_finished(note), note.id), default=None)
