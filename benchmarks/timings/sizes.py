"""The room that a rollout takes on disk, and in memory while it is sealed."""

import math
import random
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, megabytes
from benchmarks.harness.rounds import Figures, Options, medians
from benchmarks.harness.servers import file_bytes, reply_to, serving
from benchmarks.harness.workloads import AGENT, LONG, SHORT, Rollout, Workload, generate, one_rollout, require
from rollstitch import AsyncClient
from rollstitch.wire import encoding

ALLOWANCE_PER_CALL = 400
LEAST_RAW_BYTES = 2_000_000  # so that a part-filled page does not show
MEDIA_TYPES = {"msgpack": encoding.MSGPACK, "JSON": encoding.JSON}
KEPT_BYTES = 8_000_000  # of a reply's end: enough for a whole sample, or a response's last item


async def storage(options: Options) -> AsyncIterator[Row]:
    """Bytes stored when full prompts arrive in forward, reverse and shuffled order.

    The figure is the size of the store's files once its rollouts are sealed and its server has stopped, less an
    empty store's. A size is not noisy, so each is measured once.
    """
    empty = options.new_store()
    async with ours.connected(empty) as client:
        await client.runs()

    for workload in options.chosen(SHORT, AGENT, LONG):
        count = math.ceil(LEAST_RAW_BYTES / workload.raw_bytes)
        rollouts = generate(replace(workload, at_once=count), options.seed)
        forward = list(range(workload.turns))
        shuffled = random.Random(options.seed).sample(forward, len(forward))
        for name, order in {"forward": forward, "reverse": forward[::-1], "shuffled": shuffled}.items():
            store = options.new_store()
            await _fill(store, workload, rollouts, order)
            stored = (file_bytes(store) - file_bytes(empty)) / count
            allowance = ALLOWANCE_PER_CALL * workload.turns
            yield Row(
                f"bytes stored, `{workload.name}`, {name}",
                f"{stored / 1e3:,.1f} kB",
                f"{workload.raw_bytes / 1e3:,.1f} kB raw, plus {allowance / 1e3:,.1f} kB",
                (stored - allowance) / workload.raw_bytes,
                targets.STORED,
            )


async def _fill(store: Path, workload: Workload, rollouts: list[Rollout], order: list[int]) -> None:
    ids, records = ours.fresh_records(rollouts)
    with serving(store) as server:
        # Plain HTTP, because the client would cut each prompt to its new tail.
        for turn in order:
            reply_to(server.ask("POST", "/v1/captures", b"".join(encoding.pack(calls[turn]) for calls in records)))
        async with AsyncClient(server.url) as client:
            ours.check_trajectories(rollouts, await ours.seal(client, workload, ids))


async def seal_memory(options: Options) -> AsyncIterator[Row]:
    """How far the seal of `long` raises the server's peak memory.

    Each seal gets a newly started server, warmed up on a `short` rollout. One that had taken the pushes, or sealed
    `long` before, would reuse its cache and its freed heap, and so seem to need nothing.
    """
    for format_ in ("samples", "response"):
        (figures,) = (await medians({"ours": partial(_round, options, format_)}, options.repeats)).values()
        for name, size in figures.items():
            yield Row(
                f"extra memory to seal `long`, {format_} in {name}",
                megabytes(size),
                "",
                size / 1e6,
                targets.SEAL_MEMORY,
            )


async def _round(options: Options, format_: str) -> Figures:
    small, large = one_rollout(SHORT, options.seed), one_rollout(LONG, options.seed)
    store = options.new_store()
    async with ours.connected(store) as client:
        ids = {name: [await ours.load(client, rollout) for rollout in (small, large)] for name in MEDIA_TYPES}

    figures = {}
    for name, (small_id, large_id) in ids.items():
        with serving(store) as server:
            headers = {"accept": MEDIA_TYPES[name]}
            async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=None, trust_env=False) as http:
                await _seal_and_discard(http, small_id, small, format_)
                server.reset_peak_memory()
                before = server.peak_memory()
                await _seal_and_discard(http, large_id, large, format_)
                figures[name] = server.peak_memory() - before
    return figures


async def _seal_and_discard(http: httpx.AsyncClient, rollout_id: str, rollout: Rollout, format_: str) -> None:
    """Checks that the reply is large enough for all its prompts, and that the last prompt is there, exactly."""
    end = bytearray()
    async with http.stream("POST", f"/v1/rollouts/{rollout_id}/seal", json={"format": format_}) as reply:
        reply.raise_for_status()
        async for chunk in reply.aiter_bytes():
            end += chunk
            del end[:-KEPT_BYTES]

    prompts = [call.prompt for call in (rollout.calls if format_ == "response" else rollout.calls[-1:])]
    least = sum(prompt.nbytes for prompt in prompts)
    require(reply.num_bytes_downloaded >= least, f"{format_} of {reply.num_bytes_downloaded} bytes; {least} are due")
    last = (
        prompts[-1].tobytes()
        if http.headers["accept"] == encoding.MSGPACK
        else encoding.dumps(prompts[-1]).strip(b"[]")
    )
    require(last in end, f"{format_} lacks the last prompt")
