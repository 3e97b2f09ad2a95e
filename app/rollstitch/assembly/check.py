"""Checks branches against stored entries and payloads, with neither the token tree nor the code that built them."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from rollstitch.assembly.annotations import Annotations
from rollstitch.assembly.verdict import Verdict
from rollstitch.assembly.versions import Begun, spans_of
from rollstitch.ledger.export import logprobs_of
from rollstitch.ledger.log import Call, Payload
from rollstitch.records.carrier import CARRIER_FIELDS
from rollstitch.records.media import prefix_hashes, shared_length, sorted_spans
from rollstitch.records.sample import Branch, Turn
from rollstitch.wire.arrays import FLOAT32, TOKEN_BYTES, as_float32

Stored = list[tuple[Turn, Call, Payload]]


class UnsafeSample(Exception):
    pass


class _Checked(Struct, frozen=True):
    branch: Branch
    parent: "_Checked | None"
    tokens: bytes
    media: list[dict[str, Any]]  # its whole sample's
    agreed: dict[Call, int]  # how much of each call's sequence is known to match, so that none is compared twice


class TreeCheck:
    """For one rollout's branches, in order."""

    def __init__(self, verdict: Verdict, payloads: Mapping[Call, Payload]) -> None:
        self._verdict, self._payloads = verdict, payloads
        self._checked: list[_Checked] = []
        self._trained: set[str] = set()

    def add(self, branch: Branch) -> None:
        captured, before = self._verdict.captured, len(self._trained)
        stored = [(turn, call := captured[turn.model_call_id], self._payloads[call]) for turn in branch.turns]
        self._trained.update([turn.model_call_id for turn in branch.turns])
        _require(len(self._trained) == before + len(stored), "a call trains twice")
        length = stored[-1][0].end - branch.start
        _require(len(branch.token_ids) == len(branch.loss_mask) == len(branch.logprobs) == length, "lengths differ")
        checked = self._attached(branch)
        _check_tokens(checked, stored, captured)
        _check_mask_and_logprobs(branch, stored)
        _check_spans(checked, stored, self._verdict.begun)
        if any(self._verdict.annotations) or branch.teacher_logprobs is not None:
            _check_annotations(branch, self._verdict.annotations)
        if branch.top_logprobs or branch.sampling_mask or any(call.carried for _, call, _ in stored):
            for name in CARRIER_FIELDS:
                _check_carrier(name, branch, stored)
        if branch.routed_experts is not None:
            _check_routes(branch, stored)
        self._checked.append(checked)

    def _attached(self, branch: Branch) -> _Checked:
        if branch.parent is None:
            _require(not (branch.start or branch.shared_media), "a branch leaves out what no parent has")
            return _Checked(branch, None, branch.token_ids.tobytes(), branch.media, {})
        _require(0 <= branch.parent < len(self._checked), "a branch comes before its parent")
        parent = self._checked[branch.parent]
        _require(0 < branch.start < parent.branch.length, "a branch starts outside its parent")
        if branch.routed_experts is not None:
            _check_inherited_routes(branch, parent.branch, self._verdict.captured)
        media = parent.media[: branch.shared_media] + branch.media
        return _Checked(branch, parent, branch.token_ids.tobytes(), media, {})


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise UnsafeSample(fault)


def _check_tokens(checked: _Checked, stored: Stored, captured: Mapping[str, Call]) -> None:
    """Each call's whole sequence is a prefix of the sample. It is compared from its end back, a stretch at a time."""
    for turn, entry, _ in reversed(stored):
        length = (entry.base_length or 0) + len(entry.tail) // TOKEN_BYTES
        if turn.end != length or turn.start != length - entry.generated:
            raise UnsafeSample(f"turn {entry.id} is out of place")
        holder = checked
        while length > (known := holder.agreed.get(entry, 0)):
            holder.agreed[entry] = length
            from_base, from_parent = entry.base_length or 0, holder.branch.start
            if length > (start := max(from_base, from_parent, known)):
                tail = entry.tail[(start - from_base) * TOKEN_BYTES : (length - from_base) * TOKEN_BYTES]
                if not holder.tokens.startswith(tail, (start - from_parent) * TOKEN_BYTES):
                    raise UnsafeSample(f"the tokens of {turn.model_call_id} differ from those stored with {entry.id}")
                length = start
            if length <= known:
                break
            if length <= from_base:
                entry = captured[entry.base or ""]
            elif holder.parent:
                holder = holder.parent


def _check_mask_and_logprobs(branch: Branch, stored: Stored) -> None:
    mask, logprobs = branch.loss_mask.tobytes(), branch.logprobs.tobytes()
    width, previous_end = FLOAT32.itemsize, 0
    _require(stored[0][0].start > branch.start, "a branch's first token trains")
    for turn, call, payload in stored:
        start, end, values = turn.start - branch.start, turn.end - branch.start, payload.logprobs
        if len(values) != call.generated * width:
            values = logprobs_of(call, payload).astype(FLOAT32).tobytes()
        if start < previous_end or mask.find(1, previous_end, start) >= 0 or mask.find(0, start, end) >= 0:
            raise UnsafeSample(f"the loss mask is wrong at {call.id}")
        if not logprobs.startswith(bytes((start - previous_end) * width) + values, previous_end * width):
            raise UnsafeSample(f"the logprobs of {call.id} differ from those stored")
        previous_end = end


def _check_spans(checked: _Checked, stored: Stored, begun: Begun) -> None:
    versions = [
        (turn.start + span["start"], turn.start + span["end"], repr(span["version"]))
        for turn, call, _ in stored
        for span in spans_of(call, begun)
    ]
    delivered = [(span["start"], span["end"], repr(span["version"])) for span in checked.branch.weight_versions]
    _require(sorted(delivered) == sorted(versions), "weight_versions differ from those stored")
    if checked.media or any(call.fields.get("media") for _, call, _ in stored):
        media = sorted_spans(checked.media)
        hashes = prefix_hashes(media)
        _require(hashes[-1] == stored[-1][1].media_hash, "media differ from those stored")
        for turn, call, _ in stored:
            _require(hashes[bisect_left(media, (turn.end,))] == call.media_hash, f"{call.id} saw other media")


def _check_annotations(branch: Branch, annotations: Annotations) -> None:
    expected: bytearray | None = bytearray()
    for turn in branch.turns:
        _require(turn.reward == annotations.rewards.get(turn.model_call_id), "a call's reward differs from that stored")
        if expected is not None and (values := annotations.teacher_logprobs.get(turn.model_call_id)):
            expected += bytes((turn.start - branch.start) * FLOAT32.itemsize - len(expected)) + values
        else:
            expected = None
    found = None if branch.teacher_logprobs is None else branch.teacher_logprobs.tobytes()
    _require(found == expected, "teacher_logprobs differ from those stored")


def _check_carrier(name: str, branch: Branch, stored: Stored) -> None:
    joined = getattr(branch, name)
    carriers = [(turn, carrier) for turn, _, payload in stored if (carrier := getattr(payload, name)) is not None]
    if joined is None:
        _require(not carriers, f"{name} was dropped")
        return
    at = 0
    for turn, carrier in carriers:
        entries = slice(at, at := at + len(carrier.ids))
        same = np.array_equal(joined.counts[turn.start - branch.start : turn.end - branch.start], carrier.counts)
        same = same and np.array_equal(joined.ids[entries], carrier.ids)
        if carrier.logprobs is not None:
            same = same and joined.logprobs is not None
            same = same and np.array_equal(joined.logprobs[entries], as_float32(carrier.logprobs))
        _require(same, f"the {name} of {turn.model_call_id} differ from those stored")
    _require(len(joined.counts) == len(branch.token_ids), f"{name}.counts has the wrong length")
    _require(at == len(joined.ids) == joined.counts.sum() and joined.counts.min() >= 0, f"{name} has stray rows")
    _require(joined.logprobs is None or len(joined.logprobs) == at, f"{name} has stray logprobs")


def _check_routes(branch: Branch, stored: Stored) -> None:
    routes = np.asarray(branch.routed_experts)
    _require(len(routes) == len(branch.token_ids) - 1, "routed_experts has the wrong length")
    for turn, call, payload in stored:
        first, at = turn.start - 1 - (call.fields.get("routed_experts_start") or 0), turn.start - 1 - branch.start
        same = payload.routed_experts is not None and np.array_equal(
            routes[at : at + call.generated], payload.routed_experts.experts[first : first + call.generated]
        )
        _require(same, f"the routes of {call.id} differ from those stored")


def _check_inherited_routes(branch: Branch, parent: Branch, captured: Mapping[str, Call]) -> None:
    own, theirs = captured[branch.turns[-1].model_call_id], [captured[turn.model_call_id] for turn in parent.turns]
    _require(parent.routed_experts is not None, "a branch's parent has no routes")
    _require({call.fields.get("model") for call in theirs} == {own.fields.get("model")}, "routes of another model")
    _require(shared_length(own.media, theirs[-1].media, branch.start) == branch.start, "routes of other media")
