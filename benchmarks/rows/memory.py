"""Extra server memory to seal `long`: how far the seal raises the peak of resident memory.

Each seal gets a newly started server, warmed up on a `short` rollout. One that had taken the pushes, or
sealed `long` before, would reuse its cache and its freed heap, and so seem to need nothing.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import httpx

from benchmarks.checks import require
from benchmarks.command import Options
from benchmarks.process import serving
from benchmarks.report import Row, Target
from benchmarks.sides import ours
from benchmarks.timing import Figures, medians
from benchmarks.workloads import LONG, SHORT, Rollout, generate
from rollstitch.wire import encoding

TARGET = Target(64, 16, at_most=True, unit=" MB")
MEDIA_TYPES = {"msgpack": encoding.MSGPACK, "JSON": encoding.JSON}
KEPT_BYTES = 8_000_000  # of a reply's end: enough for a whole sample, or a response's last item


async def measure(options: Options) -> AsyncIterator[Row]:
    if LONG not in options.workloads:
        return
    for format_ in ("samples", "response"):
        (figures,) = (await medians({"ours": partial(_round, options, format_)}, options.repeats)).values()
        for name, megabytes in figures.items():
            yield Row(f"extra memory to seal `long`, {format_} in {name}", f"{megabytes:.1f} MB", "", megabytes, TARGET)


async def _round(options: Options, format_: str) -> Figures:
    (small,) = generate(replace(SHORT, at_once=1), options.seed)
    (large,) = generate(LONG, options.seed)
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
                figures[name] = (server.peak_memory() - before) / 1e6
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
