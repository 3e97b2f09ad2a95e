"""Media spans. Equal placeholder ids under different digests are different tokens."""

from itertools import zip_longest
from typing import Any

Span = tuple[int, int, str]  # offset, length, digest


def sorted_spans(media: list[dict[str, Any]] | None) -> list[Span]:
    return sorted((span["offset"], span["length"], span["digest"]) for span in media or ())


def shared_length(one: list[Span], other: list[Span], limit: int) -> int:
    """How many of the first ``limit`` positions come before any difference between two prompts' media."""
    differing = next((pair for pair in zip_longest(one, other) if pair[0] != pair[1]), ())
    return min([limit, *(span[0] for span in differing if span)])


def shared_spans(one: list[Any], other: list[Any]) -> int:
    """How many spans the two lists start with in common."""
    differences = (at for at, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1])
    return next(differences, len(one))
