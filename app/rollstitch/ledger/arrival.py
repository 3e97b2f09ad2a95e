"""A capture made ready for the log. This is all the work of admitting it that needs nothing of its rollout."""

from typing import Any

import numpy as np
import orjson
from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128

from rollstitch.ledger import rows
from rollstitch.records.capture import Annotation, BadRecord, Capture, Event
from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.records.experts import Routes, narrowed
from rollstitch.wire import arrays
from rollstitch.wire.arrays import TOKEN_BYTES, Array
from rollstitch.wire.encoding import LazyList, LazyMap

PIECE_BYTES = 4 * 2**20
_IN_PAYLOAD = frozenset([*CARRIER_FIELDS, "routed_experts", "output_items"])
_KEPT_ELSEWHERE = _IN_PAYLOAD.union(
    ["rollout_id", "model_call_id", "prompt_token_ids", "generation_token_ids", "generation_log_probs", "prompt_base"]
)
_FIELD_ORDER = {name: place for place, name in enumerate(Capture.model_fields)}
# How a record was encoded is no part of its content.
_ENCODING = frozenset(["attempt", "schema_version", "prompt_is_delta", "prompt_base", "routed_experts_start"])
_ZERO_MEANS_SOMETHING = frozenset(["temperature", "token_item_index"])


class Base(Struct, frozen=True):
    id: str | None = None
    length: int | None = 0  # None for all of it
    digest: str | None = None


class Arrival(Struct, eq=False):
    rollout_id: str
    model_call_id: str
    attempt: int
    base: Base
    must_exist: bool
    tokens: bytes  # the prompt after its base, then the generation
    generated: int
    prompt_length: int | None
    fields: dict[str, Any]
    carried: list[str]
    content: bytes  # digest of everything but the prompt, in any encoding
    sent_as: int | None  # digest of a delta as it was sent
    payload: list[bytes]  # in pieces, if it is large
    pieces: list[int] | None = None  # where in the log those have been put

    @property
    def prompt(self) -> memoryview:
        return memoryview(self.tokens)[: len(self.tokens) - self.generated * TOKEN_BYTES]


Admissible = Arrival | Event | Annotation | BadRecord


def arrival_of(capture: Capture) -> Arrival:
    values, stated = vars(capture), capture.model_fields_set
    fields = {name: values[name] for name in sorted(stated - _KEPT_ELSEWHERE, key=_FIELD_ORDER.__getitem__)}
    carried = [name for name in (*CARRIER_FIELDS, "routed_experts") if values[name] is not None]
    content = _content_digest(capture, fields, carried)
    # A stated null leaves no trace in the payload, and must come back as it was sent.
    fields |= {name: None for name in stated & _IN_PAYLOAD if values[name] is None}
    base, must_exist = Base(), False
    if capture.prompt_is_delta:
        base = Base(capture.parent_call_id, None)
    elif given := capture.prompt_base:
        base, must_exist = (
            Base(given["model_call_id"], given["length"], given.get("digest")),
            given.get("must_exist", False),
        )
        fields["prompt_base"] = [base.id, base.length]
    prompt, sent_as = capture.prompt_token_ids.tobytes(), None
    if base.id is not None:
        sent_as = xxh3_64_intdigest(prompt, xxh3_64_intdigest(f"{base.id} {base.length} {base.digest}".encode()))
    return Arrival(
        capture.rollout_id,
        capture.model_call_id,
        capture.attempt,
        base,
        must_exist,
        prompt + capture.generation_token_ids.tobytes(),
        len(capture.generation_token_ids),
        capture.prompt_length,
        fields,
        carried,
        content,
        sent_as,
        _payload(capture, carried),
    )


def _content_digest(capture: Capture, fields: dict[str, Any], carried: list[str]) -> bytes:
    # An absent field, a null and an empty default all say the same.
    said = {
        name: value
        for name, value in fields.items()
        if name not in _ENCODING and (value or (value is not None and name in _ZERO_MEANS_SOMETHING))
    }
    generation = capture.generation_token_ids
    content = xxh3_128(orjson.dumps([len(generation), said, capture.output_items or None], option=orjson.OPT_SORT_KEYS))
    content.update(generation.tobytes())
    content.update(capture.generation_log_probs.tobytes())
    for name in carried:
        content.update(name.encode())
        value = getattr(capture, name)
        parts = [_own_rows(capture, value)] if isinstance(value, Routes) else value.to_wire().values()
        for part in parts:
            content.update(part.size.to_bytes(8, "little"))
            canonical = arrays.floats(arrays.without_infinity(part)) if part.dtype.kind == "f" else part
            content.update(np.ascontiguousarray(canonical).ravel().data)
    return content.digest()


def _own_rows(capture: Capture, routes: Routes) -> Array:
    """The rows that produced the call's tokens. Senders leave out different amounts of the others."""
    if capture.prompt_length is None:
        return routes.experts
    first = capture.prompt_length - 1 - (capture.routed_experts_start or 0)
    return narrowed(routes.experts[max(first, 0) : max(first + len(capture.generation_token_ids), 0)])


def _payload(capture: Capture, carried: list[str]) -> list[bytes]:
    held = LazyMap()
    for name in carried:
        value = getattr(capture, name)
        is_routes = isinstance(value, Routes)
        held[name] = LazyList(2, [value.experts, value.text_dtype]) if is_routes else LazyMap(value.to_wire())
    row = rows.PAYLOAD.row(
        logprobs=capture.generation_log_probs.tobytes(), output_items=capture.output_items, arrays=held
    )
    return rows.checksummed_in_pieces(row, PIECE_BYTES) if carried else [rows.checksummed(row)]
