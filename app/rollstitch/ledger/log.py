"""What a rollout's log holds: one row per record, as a small entry and, for a capture, a payload of its arrays.

Entries and payloads are msgpack lists behind a checksum. Their field order is the stored format.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import orjson
from xxhash import xxh3_64_digest, xxh3_128

from rollstitch.ledger.tree import Segment
from rollstitch.records.capture import Capture
from rollstitch.records.carrier import CARRIER_FIELDS, Carrier
from rollstitch.records.experts import Routes, narrowed
from rollstitch.records.media import Span, sorted_spans
from rollstitch.wire import arrays, encoding
from rollstitch.wire.arrays import Array

_CHECKSUM_BYTES = 8
_NOWHERE = Segment()
_KEPT_ELSEWHERE = frozenset(
    ["rollout_id", "model_call_id", "prompt_token_ids", "generation_token_ids", "generation_log_probs"]
).union(CARRIER_FIELDS, ["routed_experts", "output_items", "prompt_base"])
_FIELD_ORDER = {name: place for place, name in enumerate(Capture.model_fields)}
# How a record was encoded is no part of its content.
_ENCODING = frozenset(["attempt", "schema_version", "prompt_is_delta", "prompt_base", "routed_experts_start"])
_ZERO_MEANS_SOMETHING = frozenset(["temperature", "token_item_index"])


class Corrupt(Exception):
    """Stored bytes fail their checksum."""


class Row(NamedTuple):
    entry: bytes
    payload: bytes | None = None


def checksummed(value: Any) -> bytes:
    data = encoding.pack(value)
    return xxh3_64_digest(data) + data


def verified(stored: bytes) -> Any:
    data = memoryview(stored)[_CHECKSUM_BYTES:]
    if not stored.startswith(xxh3_64_digest(data)):
        raise Corrupt
    return msgpack.unpackb(data)


@dataclass(slots=True, eq=False, repr=False)
class Call:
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

    # Known once the entry is replayed.
    index: int = -1  # in the log
    payload: bytes | None = None  # as stored, if it is small and was admitted here; that spares the seal a read
    segment: Segment = _NOWHERE  # holds the end of its complete sequence
    length: int = 0
    prompt_length: int = 0

    @property
    def media(self) -> list[Span]:
        return sorted_spans(self.fields.get("media"))

    def to_entry(self) -> list[Any]:
        tokens = [self.base, self.base_length, self.tail, self.generated]
        delta = [self.sent_as, self.claimed_digest, self.media_from_base]
        fields = self.fields
        if self.media_from_base:
            fields = fields | {"media": fields["media"][self.media_from_base :]}
        return ["capture", self.id, self.content, self.prompt_digest, *tokens, fields, self.carried, *delta]


@dataclass(slots=True)
class Note:
    """Any other entry: ``begin``, ``cancel``, ``lost``, ``conflict``, or a ``refused`` record."""

    kind: str
    id: str
    fields: dict[str, Any] = field(default_factory=dict)

    def to_entry(self) -> list[Any]:
        return [self.kind, self.id, self.fields]


class Receipt(NamedTuple):
    """Enough of a call to recognise a resend. It outlives the tokens."""

    content: bytes
    prompt_digest: int | None
    sequence_digest: int | None
    length: int
    sent_as: list[int]


@dataclass(slots=True, eq=False)
class Payload:
    logprobs: bytes  # float32 where that is exact, else float64
    output_items: list[dict[str, Any]] | None
    top_logprobs: Carrier | None = None
    sampling_mask: Carrier | None = None
    routed_experts: Routes | None = None

    @classmethod
    def read(cls, stored: bytes) -> "Payload":
        logprobs, items, extras = verified(stored)
        payload = cls(logprobs, items)
        if extras:
            for name in CARRIER_FIELDS:
                if name in extras:
                    setattr(payload, name, Carrier(**{k: arrays.decode(v) for k, v in extras[name].items()}))
            if "routed_experts" in extras:
                experts, text_dtype = extras["routed_experts"]
                payload.routed_experts = Routes(arrays.decode(experts), text_dtype)
        return payload


def split(capture: Capture) -> tuple[dict[str, Any], list[str], bytes, bytes]:
    """A capture's small fields, what it carries, its payload, and the digest of its content in any encoding."""
    values = vars(capture)
    names = sorted(capture.model_fields_set - _KEPT_ELSEWHERE, key=_FIELD_ORDER.__getitem__)
    fields = {name: values[name] for name in names}
    # An absent field, a null and an empty default all say the same.
    said = {
        name: value
        for name, value in fields.items()
        if name not in _ENCODING and (value or (value is not None and name in _ZERO_MEANS_SOMETHING))
    }
    generation, logprobs = capture.generation_token_ids, capture.generation_log_probs.tobytes()
    content = xxh3_128(orjson.dumps([len(generation), said, capture.output_items or None], option=orjson.OPT_SORT_KEYS))
    content.update(generation.tobytes())
    content.update(logprobs)
    extras: dict[str, Any] = {}
    for name in CARRIER_FIELDS:
        if (carrier := values[name]) is not None:
            extras[name] = carrier
            _digest_arrays(content, name, *carrier.to_wire().values())
    if (routes := capture.routed_experts) is not None:
        extras["routed_experts"] = [routes.experts, routes.text_dtype]
        _digest_arrays(content, "routed_experts", _own_rows(capture, routes))
    return fields, list(extras), checksummed([logprobs, capture.output_items, extras]), content.digest()


def _own_rows(capture: Capture, routes: Routes) -> Array:
    """The rows that produced the call's tokens. Senders leave out different amounts of the others."""
    if capture.prompt_length is None:
        return routes.experts
    first = capture.prompt_length - 1 - (capture.routed_experts_start or 0)
    return narrowed(routes.experts[max(first, 0) : max(first + len(capture.generation_token_ids), 0)])


def _digest_arrays(content: xxh3_128, name: str, *parts: Array) -> None:
    content.update(name.encode())
    for part in parts:
        content.update(part.size.to_bytes(8, "little"))
        content.update((arrays.floats(arrays.without_infinity(part)) if part.dtype.kind == "f" else part).tobytes())
