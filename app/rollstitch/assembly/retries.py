"""Of the calls with one prompt, at most one is kept. Where the records do not say which, none is."""

from collections.abc import Hashable
from functools import cached_property
from typing import Literal

from rollstitch.assembly.link import Forest
from rollstitch.ledger.log import Call

Fate = Literal["abandoned_retry", "ambiguous_parent", "unresolved_retry"]
# Why none of a prompt's replies is kept.
Doubt = Literal["none_continued", "several_continued", "twins", "rolled_back", "untimed_start", "perhaps_rerun"]


def _finished(call: Call) -> float:
    """0 if unknown."""
    return call.fields.get("created_at") or 0.0


def resolve_retries(forest: Forest, empty: list[Call], terminal: Call | None) -> tuple[dict[Call, Fate], set[Doubt]]:
    """The calls that are dropped, and why. A call's descendants share its fate."""
    if not (empty or forest.ambiguous) and len({call.prompt_length for call in forest.calls}) == len(forest.calls):
        return {}, set()  # no two prompts can be the same
    replies: dict[Hashable, list[Call]] = {}
    prompt_of = forest.linker.prompt_of
    for call in forest.calls:
        replies.setdefault(prompt_of(call), []).append(call)
    for call in empty:
        replies.get(prompt_of(call), []).append(call)

    dropped: dict[Call, Fate] = dict.fromkeys(forest.ambiguous, "ambiguous_parent")
    doubts: set[Doubt] = set()
    evidence = _Evidence(forest, terminal)
    # Shorter prompts come first, so a parent's fate is settled before its children are looked at.
    for group in replies.values():
        if dropped:
            for call in group:
                if (parent := forest.parent.get(call)) in dropped:
                    dropped[call] = dropped[parent]
        if len(group) > 1 and (rivals := [call for call in group if call.generated and call not in dropped]):
            kept = evidence.choose(rivals, group)
            if isinstance(kept, Call):
                dropped.update((call, "abandoned_retry") for call in rivals if call is not kept)
            else:
                dropped.update((call, "unresolved_retry") for call in rivals)
                doubts.add(kept)
    return dropped, doubts


class _Evidence:
    """What the terminal, later calls and the clock say about which reply the agent went on with."""

    def __init__(self, forest: Forest, terminal: Call | None) -> None:
        self._forest = forest
        self._terminal = terminal

    def choose(self, rivals: list[Call], replies: list[Call]) -> Call | Doubt:
        for call in rivals:
            if call in self._scored:
                return call
        kept = self._only_one_continued(rivals) if len(rivals) != 1 else rivals[0]
        if not isinstance(kept, Call):
            return kept
        latest, is_known = self._branch_ends[kept]
        if is_known and any(_finished(reply) > latest for reply in replies):
            return "rolled_back"  # the agent may have rolled back to this prompt and stopped
        if kept not in self._forest.parent and not all(0 < _finished(c) < latest for c in rivals if c is not kept):
            # A rerun under the same id looks like a retried first call.
            return "perhaps_rerun" if is_known and all(map(_finished, rivals)) else "untimed_start"
        return kept

    def _only_one_continued(self, rivals: list[Call]) -> Call | Doubt:
        candidates = [call for call in rivals if call in self._continued or call in self._perhaps_continued]
        if not candidates:
            return "none_continued"
        if not self._continued.issuperset(candidates):
            return "twins"
        return candidates[0] if len(candidates) == 1 else "several_continued"

    @cached_property
    def _scored(self) -> set[Call]:
        return set(self._forest.path_to(self._terminal))

    @cached_property
    def _continued(self) -> set[Call]:
        return set(self._forest.parent.values())

    @cached_property
    def _perhaps_continued(self) -> set[Call]:
        twins = {id(parents): parents for parents in self._forest.ambiguous.values()}
        return {call for parents in twins.values() for call in parents}

    @cached_property
    def _branch_ends(self) -> dict[Call, tuple[float, bool]]:
        """The latest known time in each call's branch, and whether that is surely its end: every leaf is timed."""
        calls = self._forest.calls
        ends = {call: (_finished(call), call in self._continued or _finished(call) > 0) for call in calls}
        for call in reversed(calls):
            if parent := self._forest.parent.get(call):
                ends[parent] = max(ends[parent][0], ends[call][0]), ends[parent][1] and ends[call][1]
        return ends
