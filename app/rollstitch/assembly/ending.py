"""How a rollout ended. An engine's label on the last reply that trains is only part of the evidence."""

from rollstitch.assembly.link import Forest
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call, Note
from rollstitch.records.endings import AT_CEILING, CUT_SHORT, Ending, ending_of_reply
from rollstitch.records.trajectory import Disposition


def ending_of(
    cancels: list[Note], forest: Forest, set_aside: dict[Call, Disposition], leaves: list[Call], named: Call | None
) -> Ending:
    """``leaves`` end the chains that train. ``named`` is the terminal as it was named, which may be empty."""
    last = [named] if named else _latest(leaves)
    if named is None and (empty := [call for call, why in set_aside.items() if why == "empty"]):
        last = _empty_sequels(forest, empty, last) or last
    endings = {_ending_of_call(call) for call in last}
    was_scored_as_final = named is not None and named.fields.get("finish_reason") == "stop"
    if cancels and not was_scored_as_final and (cancel := _cancel_after(cancels, last)):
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


def _cancel_after(cancels: list[Note], last: list[Call]) -> Note | None:
    """The agent asked once more, and got no reply."""
    ended_at = max(map(_finished, last))
    was_to_go_on = any(call.fields.get("finish_reason") == "tool_calls" for call in last)

    def is_later(cancel: Note) -> bool:
        if cancel.fields.get("finish_reason") == AT_CEILING:  # calls that were under way may have ended after it
            return True
        if ended_at and _finished(cancel):
            return ended_at < _finished(cancel)
        return was_to_go_on or cancel.fields.get("finish_reason") == "length"  # a context only grows

    return max(filter(is_later, cancels), key=lambda note: (_finished(note), note.id), default=None)


def unanswered(ledger: Ledger, set_aside: dict[Call, Disposition], excluded: set[str]) -> list[Note]:
    """The cancels of the task's own calls, less those whose reply the agent kept after all."""
    cancels = [
        note
        for note in ledger.notes["cancel"].values()
        if not (note.id in excluded or note.fields.get("side_call"))
        and (note.id not in ledger.calls or ledger.calls[note.id] in set_aside)
    ]
    outlived = _begun_before_the_last_reply(ledger, set_aside) if cancels else ()
    return [note for note in cancels if not (note.fields.get("finish_reason") == AT_CEILING and note.id in outlived)]


def _begun_before_the_last_reply(ledger: Ledger, set_aside: dict[Call, Disposition]) -> set[str]:
    """A ceiling that let a later call through did not end the rollout."""
    begun = list(ledger.notes["begin"])
    while begun and (begun[-1] not in ledger.calls or ledger.calls[begun[-1]] in set_aside):
        begun.pop()
    return set(begun)
