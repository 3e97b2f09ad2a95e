"""Media spans. Equal placeholder ids under different digests are different tokens.

An engine does not say where a chat's media are, only their order is known. Their spans then have `ORDERED` digests, and
each stands somewhere before its medium. Placeholders are filled in order, so where one call's ids start with another's,
the media that it has beyond the other's come after those ids.
"""

from itertools import accumulate, zip_longest
from typing import Any

Span = tuple[int, int, str]  # offset, length, digest
ORDERED = "ordered:"


def sorted_spans(media: list[dict[str, Any]] | None) -> list[Span]:
    return sorted((span["offset"], span["length"], span["digest"]) for span in media) if media else []


def are_ordered(spans: list[Span]) -> bool:
    return all(span[2].startswith(ORDERED) for span in spans)


def placed_after(length: int, spans: list[Span]) -> list[Span]:
    """In a sample, ordered spans follow the last call that lacks them. ``length`` is its length, or -1 for none."""
    return [(length + 1 + at, 1, digest) for at, (_, _, digest) in enumerate(spans)]


def prefix_hashes(spans: list[Span]) -> list[int]:
    """For each number of the first spans, within one process. Ordered ones have no places to compare."""
    seen = (span[2] if span[2].startswith(ORDERED) else span for span in spans)
    return list(accumulate(seen, lambda before, span: hash((before, span)), initial=0))


def shared_length(one: list[Span], other: list[Span], limit: int) -> int:
    """How many of the first ``limit`` positions come before any difference between two prompts' media."""
    if one == other:
        return limit
    differing = next(pair for pair in zip_longest(one, other) if pair[0] != pair[1])
    if None in differing and are_ordered(one) and are_ordered(other):
        return limit
    return min([limit, *(span[0] for span in differing if span)])


def shared_spans(one: list[Any], other: list[Any]) -> int:
    """How many spans the two lists start with in common."""
    if one == other:
        return len(one)
    return next(at for at, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1])
