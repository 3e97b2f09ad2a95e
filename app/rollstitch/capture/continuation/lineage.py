"""Caches of the service's captures: each rollout's index, caught up by its cursor, and the latest calls' tokens.

The index alone says which call is a parent, and tokens are kept by their digest. So any replica can continue any
rollout, and each capture is indexed once while its rollout stays cached.
"""

from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from rollstitch.capture.address import Address
from rollstitch.capture.continuation.fingerprint import digest
from rollstitch.capture.continuation.index import Index, Note
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.following import Follower
from rollstitch.capture.recorder import Clients
from rollstitch.records.capture import Capture
from rollstitch.wire.arrays import INT32, Array

_CACHED_CALLS = 100_000
_CACHED_BYTES = 256 * 2**20
_ENTRY_BYTES = 512  # beside its tokens


@dataclass(frozen=True, slots=True)
class Parent:
    call_id: str
    note: Note
    sequence: Array

    def starts(self, prompt: Array) -> bool:
        return np.array_equal(prompt[: len(self.sequence)], self.sequence)


class Lineage:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self.index = Follower(clients, Index, _CACHED_CALLS).index
        self._sequences: LRUCache[str, Array] = LRUCache(_CACHED_BYTES, getsizeof=_size)

    async def parent(self, address: Address, call_id: str, note: Note) -> Parent:
        if (sequence := self._sequences.get(note.sequence)) is not None:
            return Parent(call_id, note, sequence)
        page = await self._clients.of(address.run).captures(address.rollout_id, call_ids=[call_id], prompts="full")
        for record in page.records:
            if isinstance(record, Capture):
                sequence = _joined(record.prompt_token_ids, record.generation_token_ids)
                if digest(sequence.data) == note.sequence:
                    return Parent(call_id, note, sequence)
        raise NotContinued(Outcome.HISTORY_UNREADABLE)

    def keep(self, prompt: Array, generation: Array, parent: Parent | None) -> str:
        """Gives the sequence's digest. It takes its parent's place, so that a chain is held once."""
        if parent is not None:
            self._sequences.pop(parent.note.sequence, None)
        sequence = _joined(prompt, generation)
        name = digest(sequence.data)
        if _size(sequence) <= _CACHED_BYTES:
            self._sequences[name] = sequence
        return name


def _joined(prompt: Array, generation: Array) -> Array:
    return np.concatenate([prompt, generation]).astype(INT32, copy=False)


def _size(sequence: Array) -> int:
    return sequence.nbytes + _ENTRY_BYTES
