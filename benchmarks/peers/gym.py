"""NeMo Gym, in-process: `TokenCaptureStore.put`, then `trajectories_from_source`.

It gets its fastest setting, delta records with resolved parents. Cutting the deltas, turning arrays into
lists and computing its digests all happen outside the timing.
"""

import asyncio
from pathlib import Path

import numpy as np
from nemo_gym.token_id_capture.consumer import trajectories_from_source
from nemo_gym.token_id_capture.records import ParentResolutionStatus, TokenEntry, stamp_lineage
from nemo_gym.token_id_capture.store import TokenCaptureStore

from benchmarks.harness.rounds import Figures, Round, Stopwatch, fresh_ids, push_all
from benchmarks.harness.workloads import (
    Arrays,
    Rollout,
    Workload,
    check,
)


def prepare(workload: Workload, rollouts: list[Rollout], directory: Path) -> Round:
    store = TokenCaptureStore(directory)
    templates = [_delta_entries(rollout) for rollout in rollouts]

    async def push_and_seal() -> Figures:
        ids = fresh_ids(len(rollouts))
        entries = [
            [entry.model_copy(update={"rollout_id": id_}) for entry in template]
            for id_, template in zip(ids, templates, strict=True)
        ]
        watch = Stopwatch(len(rollouts))
        with watch.phase("push"):
            await push_all(store.put, entries)
        with watch.phase("seal"):
            if workload.sealed_as_batch:
                delivered = await asyncio.gather(*(_seal(store, id_) for id_ in ids))
            else:
                delivered = [await _seal(store, id_) for id_ in ids]
        check("NeMo Gym", rollouts, delivered)
        return watch.figures

    return push_and_seal


def _delta_entries(rollout: Rollout) -> list[TokenEntry]:
    tokens = rollout.expected[0].token_ids.tolist()
    entries = []
    for parent, call in zip([None, *rollout.calls], rollout.calls, strict=False):
        entry = TokenEntry(
            rollout_id="template",
            model_call_id=call.id,
            prompt_token_ids=tokens[parent.end if parent else 0 : len(call.prompt)],
            generation_token_ids=call.generation.tolist(),
            generation_log_probs=call.logprobs.tolist(),
        )
        entry.prompt_is_delta = parent is not None
        resolution = ParentResolutionStatus.RESOLVED if parent else ParentResolutionStatus.ROOT
        stamp_lineage(entry, parent.id if parent else None, parent_resolution=resolution, cumulative=tokens[: call.end])
        entries.append(entry)
    return entries


async def _seal(store: TokenCaptureStore, rollout_id: str) -> list[Arrays]:
    built = await trajectories_from_source(rollout_id, store)
    if built["mask_sample"]:
        return []
    items = built["rebuilt_response"]["output"]
    # The last item holds the whole sequence, so the earlier prompts need no converting.
    token_ids = np.array(items[-1]["prompt_token_ids"] + items[-1]["generation_token_ids"], dtype=np.int32)
    loss_mask = np.zeros(len(token_ids), dtype=bool)
    logprobs = np.zeros(len(token_ids), dtype=np.float32)
    for item in items:
        start = len(item["prompt_token_ids"])
        generated = slice(start, start + len(item["generation_token_ids"]))
        loss_mask[generated] = True
        logprobs[generated] = item["generation_log_probs"]
    return [Arrays(token_ids, loss_mask, logprobs)]
