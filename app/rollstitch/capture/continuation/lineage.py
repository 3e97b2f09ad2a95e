"""Which earlier call has a fingerprint. This is only a cache of the service's captures, caught up by their cursor.

So any replica can continue any rollout, and each capture is indexed once while its rollout stays cached.
"""

import asyncio
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache
from pydantic import BaseModel, ValidationError

from rollstitch.capture.address import Address
from rollstitch.capture.continuation.fingerprint import VERSION, digest
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.recorder import Clients
from rollstitch.client.asynchronous import CapturePage
from rollstitch.errors import RollstitchError
from rollstitch.records.capture import Capture, Event
from rollstitch.wire.arrays import Array

METADATA_KEY = "continuation"
_CACHED_CALLS = 100_000
_CALL_BYTES = 1024


class Note(BaseModel):
    """What a capture's metadata says of it to the call that continues it."""

    sequence: str  # the digest of its prompt and generation
    reasoning: str | None
    steering: str
    is_cut: bool  # it was stopped before it ended its turn


@dataclass(frozen=True, slots=True)
class Parent:
    call_id: str
    note: Note
    sequence: list[int]


def sequence_digest(prompt: Array, generation: Array) -> str:
    return digest(np.concatenate([prompt, generation]).astype("<i4").tobytes())


@dataclass(slots=True)
class Index:
    """Of one attempt of a rollout."""

    cursor: str | None = None
    size: int = 1
    notes: dict[str, dict[str, Note]] = field(default_factory=dict)  # by fingerprint, then by call, oldest first
    set_aside: set[str | None] = field(default_factory=set)  # cancelled, lost or in conflict
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, page: CapturePage, attempt: int) -> None:
        if page.restarted:
            self.size, self.notes, self.set_aside = 1, {}, set()
        for record in page.records:
            if record.attempt != attempt:
                continue
            if isinstance(record, Event):
                if record.kind != "begin":
                    self.set_aside.add(record.model_call_id)
                    self.size += 1
            elif record.continuation_fingerprint and (note := _note_on(record)):
                self.notes.setdefault(record.continuation_fingerprint, {})[record.model_call_id] = note
                self.size += 1 + len(note.steering) // _CALL_BYTES  # it holds the agent's whole response_format
        self.cursor = page.cursor

    def was_reasoned(self, fingerprint: str, reasoning: str) -> bool:
        return any(note.reasoning == reasoning for note in self.notes.get(fingerprint, {}).values())

    def match(self, fingerprint: str, reasoning: str | None) -> tuple[str, Note]:
        candidates = [
            (call_id, note)
            for call_id, note in self.notes.get(fingerprint, {}).items()
            if call_id not in self.set_aside and reasoning in (None, note.reasoning)
        ]
        if not candidates:
            raise NotContinued(Outcome.NO_MATCH)
        if len({note.sequence for _, note in candidates}) > 1:
            raise NotContinued(Outcome.AMBIGUOUS)
        return candidates[-1]


def _note_on(capture: Capture) -> Note | None:
    if capture.fingerprint_version != VERSION or capture.side_call or not len(capture.generation_token_ids):
        return None
    try:
        return Note.model_validate((capture.metadata or {}).get(METADATA_KEY))
    except ValidationError:
        return None


class Lineage:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._indexes: LRUCache[tuple[str, str, int], Index] = LRUCache(
            _CACHED_CALLS, getsizeof=lambda index: min(index.size, _CACHED_CALLS)
        )

    async def index(self, address: Address) -> Index:
        key = address.run, address.rollout_id, address.attempt
        index = self._indexes.setdefault(key, Index())
        async with index.reading:
            try:
                page = await self._clients.of(address.run).captures(
                    address.rollout_id, after=index.cursor, prompts="as_sent"
                )
            except RollstitchError as error:
                if error.code not in ("rollout_not_found", "rollout_retired"):
                    raise
                self._indexes.pop(key, None)
                return Index()
            index.add(page, address.attempt)
        self._indexes[key] = index  # for its new size
        return index

    async def parent(self, address: Address, call_id: str, note: Note) -> Parent:
        page = await self._clients.of(address.run).captures(address.rollout_id, call_ids=[call_id], prompts="full")
        for record in page.records:
            if isinstance(record, Capture):
                prompt, generation = record.prompt_token_ids, record.generation_token_ids
                if sequence_digest(prompt, generation) == note.sequence:
                    return Parent(call_id, note, prompt.tolist() + generation.tolist())
        raise NotContinued(Outcome.HISTORY_UNREADABLE)
