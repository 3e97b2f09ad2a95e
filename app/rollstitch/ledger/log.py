"""What a rollout's log holds: a small entry for each record and, for a capture, a payload of its arrays."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rollstitch.ledger import rows
from rollstitch.ledger.tree import Segment
from rollstitch.records.carrier import CARRIER_FIELDS, Carrier
from rollstitch.records.experts import Routes
from rollstitch.records.media import Span, prefix_hashes, sorted_spans
from rollstitch.wire import arrays

_NOWHERE = Segment()


class LogRow(NamedTuple):
    entry: bytes
    payload: bytes | None = None


class Call(Struct, eq=False):
    """A capture's entry. Its complete sequence is the first ``base_length`` tokens of ``base``, then ``tail``."""

    id: str
    content: bytes  # digest of everything but the prompt
    prompt_digest: int | None  # None until its base has arrived
    base: str | None
    base_length: int | None  # None for "all of it", until its base has arrived
    tail: bytes
    generated: int
    fields: dict[str, Any]  # the record's small fields, as sent
    carried: list[str]  # which of top_logprobs, sampling_mask and routed_experts the payload holds
    sent_as: int | None  # digest of a delta as it was sent; None for a full prompt
    claimed_digest: str | None  # of the base, to be checked when it arrives
    media_from_base: int = 0  # how many of its leading media spans the entry leaves out
    base_digest: int | None = None  # of those first tokens, if they were there when it was admitted
    pieces: list[int] | None = None  # the entries that hold a large payload
    task_prefix: int | None = None  # how many of those first tokens count as spent; a side call's do not
    kind: str = "capture"

    # Known once the entry is replayed.
    index: int = -1  # in the log
    payload: bytes | None = None  # as stored, if it is small and was admitted here; that spares the seal a read
    segment: Segment = _NOWHERE  # holds the end of its complete sequence
    length: int = 0
    prompt_length: int = 0
    _media_hash: int | None = None

    @property
    def media(self) -> list[Span]:
        return sorted_spans(self.fields.get("media"))

    @property
    def media_hash(self) -> int:
        """Kept, as every sample that holds this call is checked against it."""
        if self._media_hash is None:
            self._media_hash = prefix_hashes(self.media)[-1]
        return self._media_hash

    def stored(self) -> bytes:
        call = self
        if self.media_from_base:
            call = replace(self, fields=self.fields | {"media": self.fields["media"][self.media_from_base :]})
        return rows.checksummed(rows.CAPTURE.row_of(call))


@dataclass(slots=True)
class Note:
    """An event, an annotated value, a ``conflict``, a ``refused`` record, a ``piece`` of a payload, or ``retired``."""

    kind: str
    id: str
    fields: dict[str, Any] = field(default_factory=dict)

    def stored(self) -> bytes:
        return rows.checksummed(rows.NOTE.row_of(self))


def read_entry(stored: bytes) -> Call | Note:
    try:
        row = rows.verified(stored)
    except rows.Corrupt:
        return Note("corrupt", "")
    return Call(**rows.CAPTURE.named(row)) if row[0] == "capture" else Note(**rows.NOTE.named(row))


@dataclass(slots=True)
class Receipt:
    """Enough of a call to recognise a resend. It outlives the tokens."""

    content: bytes
    prompt_digest: int | None
    sequence_digest: int | None
    length: int
    sent_as: list[int]


class Payload(Struct, eq=False):
    logprobs: bytes  # float32 where that is exact, else float64
    output_items: list[dict[str, Any]] | None
    top_logprobs: Carrier | None = None
    sampling_mask: Carrier | None = None
    routed_experts: Routes | None = None

    @classmethod
    def read(cls, stored: bytes) -> "Payload":
        logprobs, output_items, carried = rows.verified(stored)
        payload = cls(logprobs, output_items)
        if carried:
            for name in carried.keys() & CARRIER_FIELDS:
                setattr(payload, name, Carrier(**{part: arrays.decode(each) for part, each in carried[name].items()}))
            if "routed_experts" in carried:
                experts, text_dtype = carried["routed_experts"]
                payload.routed_experts = Routes(arrays.decode(experts), text_dtype)
        return payload
