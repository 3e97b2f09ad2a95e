"""A call's parent is the call whose complete sequence is the longest prefix of its prompt, unless it states one.

Equal ids under different media are different tokens, so calls are indexed apart by the media that they hold.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable

from msgspec import Struct, field

from rollstitch.ledger.log import Call
from rollstitch.ledger.tree import Segment
from rollstitch.records.media import Span, are_ordered, placed_after


class _Endings:
    """Where complete sequences end in the tree."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls: dict[Segment, dict[int, list[Call]]] = defaultdict(dict)  # by their lengths
        for call in calls:
            self._calls[call.segment].setdefault(call.length, []).append(call)
        self._lengths = {segment: sorted(by_length) for segment, by_length in self._calls.items()}
        self._above: dict[Segment, list[Call]] = {}  # the answer at a segment's start, so each is climbed once

    def longest(self, segment: Segment, limit: int) -> list[Call]:
        """The calls that end last within the first ``limit`` tokens of this path."""
        segment = segment.holding(limit)
        climbed = []
        while True:
            lengths = self._lengths.get(segment, ())
            if count := bisect_right(lengths, limit):
                found = self._calls[segment][lengths[count - 1]]
                break
            if segment.parent is None or segment in self._above:
                found = self._above.get(segment, [])
                break
            climbed.append(segment)
            segment, limit = segment.parent, segment.start
        for passed in climbed:
            self._above[passed] = found
        return found


class Linker:
    """Finds parents among ``calls``, for them and for the empty replies beside them."""

    def __init__(self, calls: list[Call], empty: list[Call]) -> None:
        self._by_id = {call.id: call for call in calls}
        # For a call with media: where each span starts, and a number for each prefix of its list of spans.
        self._media: dict[Call, tuple[list[int], list[int]]] = {}
        self._ordered: set[Call] = set()  # their spans have no places, so a parent may have any number of the first
        numbers: dict[tuple[int, Span], int] = {}
        for call in (*calls, *empty):
            if call.fields.get("media"):
                spans, prefixes = call.media, [0]
                if are_ordered(spans):
                    self._ordered.add(call)
                    spans = [(0, 1, digest) for _, _, digest in spans]
                for span in spans:
                    prefixes.append(numbers.setdefault((prefixes[-1], span), len(numbers) + 1))
                self._media[call] = [span[0] for span in spans], prefixes
        groups = {0: calls}
        if self._media:
            groups = defaultdict(list)
            for call in calls:
                groups[self._media_within(call, call.length)].append(call)
        self._endings = {media: _Endings(group) for media, group in groups.items()}

    def prompt_of(self, call: Call) -> Hashable:
        """Equal for two calls exactly when their prompts are."""
        length = call.prompt_length
        return call.segment.holding(length), length, self._media_within(call, length) if self._media else 0

    def stated_parent(self, call: Call) -> Call | None:
        """The parent that the call states, if its tokens bear that out."""
        parent = self._by_id.get(call.fields.get("parent_call_id") or "")
        if parent is None or parent.length > call.prompt_length:
            return None
        same_ids = call.segment.holding(parent.length) is parent.segment
        seen = self._media_within(parent, parent.length)
        same_media = (
            seen in self._media[call][1] if call in self._ordered else seen == self._media_within(call, parent.length)
        )
        return parent if same_ids and same_media else None

    def inferred_parents(self, call: Call) -> list[Call]:
        """None for a root; several if the longest prefix was generated more than once."""
        if not self._media:
            return self._endings[0].longest(call.segment, call.prompt_length)
        offsets, prefixes = self._media.get(call, ([], [0]))
        if call in self._ordered:
            offsets = [call.prompt_length] * len(offsets)
        for media, limit in zip(prefixes[::-1], [*offsets, call.prompt_length][::-1], strict=True):
            endings = self._endings.get(media)
            if endings and (found := endings.longest(call.segment, min(limit, call.prompt_length))):
                return found
        return []

    def _media_within(self, call: Call, length: int) -> int:
        if call not in self._media:
            return 0
        offsets, prefixes = self._media[call]
        return prefixes[bisect_left(offsets, length)]


class Forest(Struct):
    calls: list[Call]  # parents before their children
    linker: Linker
    parent: dict[Call, Call] = field(default_factory=dict)
    ambiguous: dict[Call, list[Call]] = field(default_factory=dict)  # a call, and those that could be its parent
    link_failures: int = 0
    _media: dict[Call, list[Span]] = field(default_factory=dict)

    def path_to(self, call: Call | None) -> list[Call]:
        path = []
        while call is not None:
            path.append(call)
            call = self.parent.get(call)
        return path[::-1]

    def media_of(self, call: Call) -> list[Span]:
        """As its sample would have them."""
        if call.fields.get("media") and not self._media:
            for each in self.calls:
                self._media[each] = self._placed(each)
        return self._media.get(call, [])

    def _placed(self, call: Call) -> list[Span]:
        if not are_ordered(spans := call.media):
            return spans
        parent = self.parent.get(call)
        length, inherited = (parent.length, self._media[parent]) if parent else (-1, [])
        return inherited + placed_after(length, spans[len(inherited) :])


def link(calls: list[Call], empty: list[Call], captured: dict[str, Call]) -> Forest:
    forest = Forest(calls, linker := Linker(calls, empty))
    for call in calls:
        if stated := call.fields.get("parent_call_id"):
            if parent := linker.stated_parent(call):
                forest.parent[call] = parent
                continue
            if stated in captured:  # an absent one masks the rollout instead
                forest.link_failures += 1
        parents = linker.inferred_parents(call)
        if len(parents) == 1:
            forest.parent[call] = parents[0]
        elif parents:
            forest.ambiguous[call] = parents
    return forest
