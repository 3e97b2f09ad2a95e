"""The stored format: every row, as its fields in order. A row is a msgpack list, and a stored value is checksummed.

A field is only ever added at a row's end, with a default for the rows that were written without it.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct, defstruct, msgpack, structs
from xxhash import xxh3_64, xxh3_64_digest

from rollstitch.wire import encoding

_CHECKSUM_BYTES = 8
Cells = Sequence[Any]
# `assemble` may be given metadata with a subclass of str, which msgspec does not know.
_encoder = msgpack.Encoder(enc_hook=lambda value: Raw(encoding.pack(value)))


class Layout:
    def __init__(self, *fields: str) -> None:
        self.fields = fields
        self.row_of = attrgetter(*fields)  # an object's
        self.row: Callable[..., Any] = defstruct("Row", fields, array_like=True)  # takes keywords; a list on disk

    def row_with(self, source: object, **values: Any) -> Cells:
        """An object's, with these in place of its own."""
        return structs.astuple(self.row(**self.named(self.row_of(source)) | values))

    def named(self, row: Cells) -> dict[str, Any]:
        return dict(zip(self.fields, row, strict=False))

    def columns(self, rows: Sequence[Cells]) -> dict[str, Cells]:
        """A cell that an older row lacks is None."""
        return dict.fromkeys(self.fields, (None,) * len(rows)) | self.named(list(zip_longest(*rows)))


HEAD = Layout(
    *("attempt", "opened", "state", "facts", "snapshot_id", "version", "sealed_at", "retired_at"),
    *("mode", "require", "excluded", "mask_codes", "metrics", "late_reasons", "damaged"),
    *("ending", "touched", "sealed_keys", "is_stale", "settings", "spent"),  # since format 2
    *("versions", "sample_tokens", "timed_out", "step", "ticket", "trained", "drop_cause"),
    *("train_models", "awaited_call"),
    "earlier",
)
METRICS = Layout(
    *("n_calls", "roots", "chains", "quarantined_calls", "empty_generation_calls", "side_calls"),
    *("parent_link_failures", "generated_tokens_captured", "generated_tokens_delivered", "delivered_fraction"),
)

# The log. An entry is a capture or a note, as its kind says.
CAPTURE = Layout(
    *("kind", "id", "content", "prompt_digest", "base", "base_length", "tail", "generated", "fields", "carried"),
    *("sent_as", "claimed_digest", "media_from_base"),
    *("base_digest", "pieces", "task_prefix"),  # since format 2
)
NOTE = Layout("kind", "id", "fields")
RECEIPT = Layout("content", "prompt_digest", "sequence_digest", "length", "sent_as")  # in the note of a retirement
PAYLOAD = Layout("logprobs", "output_items", "arrays")

# The public record: four lists of rows.
RECORD = Layout("mask_reasons", "calls", "breaks", "refusals")
MASK_REASON = Layout("code", "call_ids", "detail")
CALL = Layout(
    *("model_call_id", "parent_call_id", "disposition", "prompt_digest", "prompt_tokens", "generated_tokens"),
    *("model", "weight_versions", "finish_reason", "source", "created_at", "metadata", "step"),
    *("is_cancelled_side_call", "is_terminal"),
)
BREAK = Layout("model_call_id", "nearest_call_id", "position", "region", "expected", "found", "before", "cause")
REFUSAL = Layout("model_call_id", "code", "detail")

SETTING = Layout("value")  # of a run, stored under its name

# The cards of a run's queue.
GROUP = Layout("group_id", "revision", "started", "members", "chosen", "step", "ticket", "cause", "is_released")
MEMBER = Layout(
    *("rollout_id", "opened", "sealed_at", "snapshot_id", "timed_out", "reward"),
    *("min_weight_version", "max_weight_version", "sample_tokens", "trained_tokens"),
)
STEP = Layout(
    *("name", "revision", "state", "snapshot_id", "ticket", "choice", "picks", "taken_at", "waited_seconds"),
    *("run_weight_version", "min_weight_version", "max_weight_version", "trained_tokens"),
)
PICK = Layout("group_id", "cause", "members", "advantages")


class Corrupt(Exception):
    """Stored bytes fail their checksum."""


def checksummed(row: Cells | Struct) -> bytes:
    data = _encoder.encode(row)
    return xxh3_64_digest(data) + data


def checksummed_in_pieces(row: Struct, piece_bytes: int) -> list[bytes]:
    """The same bytes, without one copy so long that every other thread would wait for it."""
    cells = structs.astuple(row)
    parts, checksum = list(encoding.chunks(encoding.LazyList(len(cells), cells), encoding.MSGPACK)), xxh3_64()
    for part in parts:
        checksum.update(part)
    return list(encoding.stretches([checksum.digest(), *parts], piece_bytes))


def verified(stored: bytes) -> Cells:
    data = memoryview(stored)[_CHECKSUM_BYTES:]
    if not stored.startswith(xxh3_64_digest(data)):
        raise Corrupt
    row: Cells = msgpack.decode(data)
    return row
