"""A radix tree of token sequences over contiguous buffers, compared bytewise.

A sequence that reaches a segment's tip extends it in place, so an unbroken rollout is one buffer. Segments are never
split and only grow, so a place in the tree stays valid, and other threads may read while one writes.
"""

import zlib
from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from rollstitch.wire.arrays import INT32, TOKEN_BYTES

Buffer = bytes | bytearray | memoryview
EMPTY_DIGEST = 1
_DIGEST_STRIDE = 512 * TOKEN_BYTES
_SEGMENT_OVERHEAD = 700
_DEEP = 4  # segments on one path


def extend_digest(digest: int, tokens: Buffer) -> int:
    """CRC-32 and Adler-32 of little-endian int32 ids, side by side.

    Both resume from their own value. So a delta's digest costs only its tail, and needs none of its base's tokens.
    """
    return zlib.crc32(tokens, digest >> 32) << 32 | zlib.adler32(tokens, digest & 0xFFFFFFFF)


def digest_text(digest: int) -> str:
    return f"{digest:016x}"


@dataclass(slots=True, eq=False, repr=False)
class Segment:
    """Positions ``start`` and up of the sequences that pass through it. A *place* is a segment and a length."""

    parent: "Segment | None" = None
    start: int = 0
    depth: int = 0
    jump: "Segment | None" = None  # a skew-binary ancestor, which makes `holding` logarithmic
    tokens: bytearray = field(default_factory=bytearray)
    digests: list[int] = field(default_factory=list)  # of the whole prefix, at every stride of `tokens`
    furthest: tuple[int, int] | None = None  # the most bytes of `tokens` yet digested, and that digest
    owners: list[str] = field(default_factory=list)  # the calls that added to it
    ends: list[int] = field(default_factory=list)  # and how far each took it

    def owner(self, length: int) -> str:
        """The call that added the last of the first ``length`` tokens, which this segment must hold."""
        return self.owners[bisect_left(self.ends, length)]

    def holding(self, length: int) -> "Segment":
        """The segment on this one's path that holds the last of the first ``length`` tokens."""
        segment = self
        while segment.start >= length and segment.parent is not None:
            jump = segment.jump
            segment = jump if jump is not None and jump.start >= length else segment.parent
        return segment

    def pieces(self, start: int, stop: int) -> list[tuple["Segment", int, int]]:
        """Positions ``start`` to ``stop`` of this path, in order, as (segment, start, stop)."""
        pieces = []
        segment: Segment | None = self.holding(stop)
        while segment is not None and stop > start:
            pieces.append((segment, max(start, segment.start), stop))
            stop, segment = segment.start, segment.parent
        return pieces[::-1]

    def read(self, start: int, stop: int) -> bytearray:
        if start >= self.start:
            return self.tokens[(start - self.start) * TOKEN_BYTES : max(stop - self.start, 0) * TOKEN_BYTES]
        parts = [
            segment.tokens[(low - segment.start) * TOKEN_BYTES : (high - segment.start) * TOKEN_BYTES]
            for segment, low, high in self.pieces(start, stop)
        ]
        return parts[0] if len(parts) == 1 else bytearray().join(parts)

    def digest(self, length: int) -> int:
        """The digest of this path's first ``length`` tokens."""
        segment = self.holding(length)
        size, digests, tokens = (length - segment.start) * TOKEN_BYTES, segment.digests, segment.tokens
        reached, digest = segment.furthest or (0, digests[0])
        if size == reached:
            return digest
        if size > reached:  # as when a rollout grows: each token is then summed once
            digest = extend_digest(digest, tokens[reached:size])
            segment.furthest = size, digest
            return digest
        at = min(size // _DIGEST_STRIDE, len(digests) - 1) * _DIGEST_STRIDE
        while at + _DIGEST_STRIDE <= size:
            stride = at // _DIGEST_STRIDE
            # Not an append: another thread may be adding the same value.
            digests[stride + 1 : stride + 2] = [extend_digest(digests[stride], tokens[at : at + _DIGEST_STRIDE])]
            at += _DIGEST_STRIDE
        return extend_digest(digests[at // _DIGEST_STRIDE], tokens[at:size])


class TokenTree:
    def __init__(self) -> None:
        self.root = Segment(digests=[EMPTY_DIGEST])
        self.size = 0  # bytes of tokens
        # Kept apart from the segments so that they form no cycle, and an evicted tree is freed at once.
        self._branches: dict[tuple[Segment, int, bytes], Segment] = {}
        # A flat copy of the last deep path followed. With a break at every turn, each prompt would walk all the others.
        self._trodden, self._trodden_end = bytearray(), self.root

    @property
    def memory(self) -> int:
        """Roughly, in bytes."""
        return self.size + len(self._trodden) + _SEGMENT_OVERHEAD * (len(self._branches) + 2)

    def new_root(self, start: int, digest: int) -> Segment:
        """For sequences whose first ``start`` tokens are known only by their digest."""
        self.size += _SEGMENT_OVERHEAD
        return Segment(start=start, digests=[digest])

    def follow(self, segment: Segment, length: int, tokens: Buffer) -> tuple[Segment, int]:
        """The furthest place that ``tokens`` reach from the given one."""
        if not self._branches and (length - segment.start) * TOKEN_BYTES == len(segment.tokens):
            return segment, length  # the tip of an unbroken rollout
        if length or len(self._branches) < _DEEP:
            return self._walk(segment, length, memoryview(tokens))
        view = memoryview(tokens)
        shared = _shared_tokens(self._trodden, 0, view)
        segment, length = self._walk(self._trodden_end.holding(shared), shared, view[shared * TOKEN_BYTES :])
        if segment.depth >= _DEEP and length > shared:
            self._trodden[shared * TOKEN_BYTES :] = view[shared * TOKEN_BYTES : length * TOKEN_BYTES]
            self._trodden_end = segment
        return segment, length

    def _walk(self, segment: Segment, length: int, rest: memoryview) -> tuple[Segment, int]:
        while rest:
            shared = _shared_tokens(segment.tokens, (length - segment.start) * TOKEN_BYTES, rest)
            length += shared
            rest = rest[shared * TOKEN_BYTES :]
            branch = self._branches.get((segment, length, bytes(rest[:TOKEN_BYTES]))) if self._branches else None
            if branch is None:
                break
            segment = branch
        return segment, length

    def grow(self, segment: Segment, length: int, tokens: Buffer, owner: str) -> Segment:
        """Adds ``tokens`` at the place where `follow` stopped, and returns the segment that holds their end."""
        if not tokens:
            return segment
        if (length - segment.start) * TOKEN_BYTES < len(segment.tokens):
            branch = Segment(segment, length, segment.depth + 1, _jump_from(segment), digests=[segment.digest(length)])
            self._branches[segment, length, bytes(tokens[:TOKEN_BYTES])] = branch
            segment = branch
        segment.tokens += tokens
        segment.owners.append(owner)
        segment.ends.append(length + len(tokens) // TOKEN_BYTES)
        self.size += len(tokens)
        return segment

    def insert(self, segment: Segment, length: int, tokens: Buffer, owner: str) -> Segment:
        segment, known = self.follow(segment, length, tokens)
        return self.grow(segment, known, tokens[(known - length) * TOKEN_BYTES :], owner)


def _jump_from(parent: Segment) -> Segment:
    near = parent.jump
    far = near.jump if near else None
    return far if near and far and parent.depth - near.depth == near.depth - far.depth else parent


def _shared_tokens(held: bytearray, offset: int, tokens: memoryview) -> int:
    count = min(len(held) - offset, len(tokens)) // TOKEN_BYTES
    if not count or held.startswith(tokens[: count * TOKEN_BYTES], offset):
        return count
    return int((np.frombuffer(held, INT32, count, offset) != np.frombuffer(tokens, INT32, count)).argmax())


def find_tokens(tokens: bytes | bytearray, sought: bytes | bytearray) -> int:
    """The position of the first occurrence, or -1."""
    at = tokens.find(sought)
    while at > 0 and at % TOKEN_BYTES:
        at = tokens.find(sought, at + 1)
    return at // TOKEN_BYTES
