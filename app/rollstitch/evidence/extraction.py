"""Public records to evidence. Nothing goes in that the clock, the backend, retirement or the reading order changes."""

import math
from collections.abc import Iterable
from itertools import chain, compress, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import orjson

from rollstitch.evidence import schema
from rollstitch.evidence.admission import require_complete, require_promotable
from rollstitch.evidence.chains import chains_of
from rollstitch.evidence.document import Evidence
from rollstitch.evidence.requests import Extraction
from rollstitch.evidence.schema import from_cells
from rollstitch.evidence.vectors import among, column_of, counts, least
from rollstitch.records.arrays import Array
from rollstitch.records.errors import validated
from rollstitch.records.replies import CallRecord, PublicRecord, Summary

_NO_METADATA: dict[str, Any] = {}
_CALL_CELLS = 10


class _Reduced(NamedTuple):
    """What is kept of a record until all have been read."""

    rollout_id: str
    scene_id: str
    facts: tuple[Any, ...]  # its row of `Rollouts`, after the scene
    calls: tuple[Any, ...]  # the cells of its calls, end to end
    reasons: tuple[tuple[Any, ...], ...]
    breaks: tuple[tuple[Any, ...], ...]


def extract(records: Iterable[Summary], store_id: str, run: str, /, **options: Any) -> Evidence:
    """``records`` is the selection, in any order: a `PublicRecord` for each rollout, or a summary if it is open."""
    request = validated(Extraction, options)
    admitted, unsealed, corrupt = [], [], []
    for record in records:
        if "store_corrupt" in record.mask_codes:
            corrupt.append(record.rollout_id)
        elif record.state == "open":
            unsealed.append(record.rollout_id)
        else:
            admitted.append(_reduce(cast(PublicRecord, record), request.gain_key))
    admitted.sort(key=itemgetter(0))
    seen = sorted([each.rollout_id for each in admitted] + unsealed)
    require_complete(request, corrupt, unsealed, [one for one, other in pairwise(seen) if one == other])
    require_promotable(request, run, len(admitted), sum([bool(each.reasons) for each in admitted]))
    criteria = schema.Criteria(**{name: getattr(request, name) for name in schema.Criteria.__annotations__})
    identity = request.store_label or store_id, run, request.cohort_label, request.stage
    return Evidence.of([schema.Stratum(*identity, criteria, _grains(admitted, unsealed))])


def scene_of_task(task_id: str) -> str:
    return f"task:{task_id}"


def _reduce(record: PublicRecord, gain_key: str | None) -> _Reduced:
    reward = _finite(record.reward)
    cells: list[Any] = []
    places: dict[str | None, int] = {None: -1}
    for place, call in enumerate(record.calls):
        places[call.model_call_id] = place
        if gain_key is None:
            gain = reward if call.disposition == "trained" else None
        else:
            gain = _finite((call.metadata or _NO_METADATA).get(gain_key))
        cells += (
            call.model_call_id,
            places[call.parent_call_id],
            call.step,
            call.disposition,
            _family(call),
            gain,
            call.generated_tokens,
            call.finish_reason,
            call.prompt_digest,
            call.prompt_tokens,
        )
    task, group, reasons, breaks = record.task_id, record.group_id, record.mask_reasons, record.breaks
    if task is not None:
        scene = scene_of_task(task)
    else:
        scene = f"rollout:{record.rollout_id}" if group is None else f"group:{group}"
    return _Reduced(
        record.rollout_id,
        scene,
        (record.attempt, task, group, record.mode, bool(reasons), reward, *_sample(record.metadata)),
        tuple(cells),
        tuple((why.code, len(why.call_ids), why.detail) for why in reasons) if reasons else (),
        tuple((b.model_call_id, b.nearest_call_id, b.position, b.region, b.cause) for b in breaks) if breaks else (),
    )


def _finite(value: Any) -> float | None:
    # Adding 0.0 makes an integer a float, and -0.0 plain 0.0. A bool is not among these types.
    return value + 0.0 if type(value) in (int, float) and math.isfinite(value) else None


def _family(call: CallRecord) -> str:
    versions = call.weight_versions
    if metadata := call.metadata:
        if (family := metadata.get("family")) not in (None, ""):
            return _text(family)
        if not versions and (stated := metadata.get("weight_version")) is not None:  # an event has no other way
            versions = [_text(stated)]
    model = call.model or "unknown"
    if len(versions) == 1:
        return f"{model}@{versions[0]}"
    return f"{model}@{'+'.join(map(str, versions))}" if versions else model


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def _sample(metadata: dict[str, Any] | None) -> tuple[str | None, int | None, str | None]:
    if not metadata:
        return None, None, None
    manifest, index, key = metadata.get("source_manifest"), metadata.get("sample_index"), metadata.get("sample_key")
    return (
        manifest if isinstance(manifest, str) else None,
        index if type(index) is int and 0 <= index <= schema.LARGEST_COUNT else None,
        key if isinstance(key, str) else None,
    )


def _grains(admitted: list[_Reduced], unsealed: list[str]) -> schema.Grains:
    ids, scene_ids, facts, calls, reasons, breaks = (tuple(map(itemgetter(n), admitted)) for n in range(6))
    scenes = {scene_id: row for row, scene_id in enumerate(sorted(set(scene_ids)))}
    fact_columns = (tuple(map(itemgetter(n), facts)) for n in range(len(facts[0])))
    rollouts = schema.Rollouts(ids, tuple(map(scenes.__getitem__, scene_ids)), *fact_columns)

    cells = tuple(chain.from_iterable(calls))
    call_ids, places, steps, *outcome, digests, tokens = (cells[n::_CALL_CELLS] for n in range(_CALL_CELLS))
    sizes = counts(list(map(len, calls))) // _CALL_CELLS
    rollout, place, step = np.repeat(np.arange(len(ids)), sizes), counts(places), counts(steps)
    parent = np.where(place < 0, -1, place + (sizes.cumsum() - sizes)[rollout])
    # A failed call has no prompt, and a side call is no part of the task.
    has_state = (step >= 0) & ~among(outcome[0], ["side_call"])
    states, state = _states(counts(rollouts.scene)[rollout], digests, counts(tokens), step, has_state)
    candidates = schema.Candidates(column_of(rollout), call_ids, column_of(parent), column_of(state), steps, *outcome)
    return schema.Grains(
        schema.Scenes(tuple(scenes)),
        rollouts,
        states,
        candidates,
        chains_of(candidates, rollout, parent, step, rollouts.masked),
        from_cells(schema.MaskReasons, _numbered(reasons)),
        from_cells(schema.Breaks, _numbered(breaks)),
        schema.LeftOut(tuple(sorted(unsealed))),
        schema.RootRows(),
        schema.ModelStates(),
        schema.Dispositions(),
        schema.Timings(),
        schema.Nominations(),
        schema.Provenance(),
    )


def _states(
    scene: Array, digests: tuple[str, ...], tokens: Array, step: Array, has_state: Array
) -> tuple[schema.States, Array]:
    """The distinct prompts of each scene, and each candidate's row among them."""
    calls = np.flatnonzero(has_state)
    digest = np.frombuffer(bytes.fromhex("".join(compress(digests, has_state.tolist()))), ">u8").astype(np.uint64)
    keys = digest, tokens[calls], scene[calls]
    order = np.lexsort(keys)
    is_new = np.ones(len(calls), bool)
    is_new[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    state = np.full(len(step), -1)
    state[calls[order]] = is_new.cumsum() - 1
    first = calls[order[is_new]]
    names = tuple(map(digests.__getitem__, first.tolist()))
    earliest = least(state[calls], step[calls], len(first))
    return schema.States(column_of(scene[first]), names, column_of(tokens[first]), column_of(earliest)), state


def _numbered(rows_by_rollout: tuple[tuple[tuple[Any, ...], ...], ...]) -> list[Any]:
    return [cell for rollout, rows in enumerate(rows_by_rollout) for row in rows for cell in (rollout, *row)]
