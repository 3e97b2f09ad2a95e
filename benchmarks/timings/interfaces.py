"""Every interface on shapes that nothing was tuned to. There are no targets here: it is for finding the worst gap.

Each cell is the median time to push one rollout and to seal it. Pushes go in bulk, with full prompts.
"""

import asyncio
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import msgpack
import numpy as np
import orjson

from benchmarks.harness import ours
from benchmarks.harness.redis import one_server
from benchmarks.harness.report import Cells
from benchmarks.harness.rounds import Options, fresh_ids, timed
from benchmarks.harness.servers import serving
from benchmarks.harness.workloads import (
    VOCABULARY,
    Arrays,
    Call,
    Rollout,
    Workload,
    check,
    expected_sample,
    one_rollout,
    require,
)
from rollstitch import AsyncClient, Client, assemble
from rollstitch.wire import encoding

# Interfaces that spell every prompt out as text or lists are left out of shapes whose prompts sum to more.
MOST_SPELLED_TOKENS = 8_000_000
MEDIA_TYPES = {encoding.MSGPACK: "msgpack", encoding.NDJSON: "NDJSON", encoding.JSON: "JSON"}
Records = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Shape:
    title: str
    make: Callable[[int], Rollout]  # from a seed
    mode: str = "single"
    reversed: bool = False


def chain(turns: int, first_prompt: int, generated: int, added: int, drift_every: int = 0) -> Callable[[int], Rollout]:
    workload = Workload("", turns, first_prompt, generated, added, at_once=1, drift_every=drift_every)
    return partial(one_rollout, workload)


def forks(seed: int) -> Rollout:
    rng = np.random.default_rng(seed)
    trunk = chain(9, 1777, 151, 97)(seed)
    shared, leaves = trunk.expected[0].token_ids, []
    for number in range(256):
        prompt = np.concatenate([shared, [number], rng.integers(VOCABULARY, size=83)], dtype=np.int32)
        generation = rng.integers(VOCABULARY, size=139, dtype=np.int32)
        leaves.append(Call(f"f{number:03}", prompt, generation, -rng.random(139, np.float32), {}))
    chains = [[*trunk.calls, leaves[0]], *([leaf] for leaf in leaves[1:])]
    return Rollout(trunk.calls + leaves, [expected_sample(calls, None) for calls in chains])


SHAPES = [
    Shape("3 turns, 258 tokens", chain(3, 97, 41, 19)),
    Shape("57 turns, 45,000 tokens", chain(57, 3001, 233, 517)),
    Shape("The same, last call first", chain(57, 3001, 233, 517), reversed=True),
    Shape("570 turns, 430,000 tokens", chain(570, 3001, 233, 517)),
    Shape("10,000 calls, 240,000 tokens", chain(10_000, 307, 11, 13)),
    Shape("The same, last call first", chain(10_000, 307, 11, 13), reversed=True),
    Shape("A break at each of 500 turns: 500 samples, 12M tokens", chain(500, 701, 53, 43, 1), "forest"),
    Shape("A 256-way fork: 256 samples, 1M tokens", forks, "forest"),
]


class Side:
    """An interface that users call. Only `push` and `seal` are timed."""

    name: str
    spells_prompts = False
    stores = True

    def prepare(self, records: Records) -> Any:
        return records

    def push(self, prepared: Any) -> None:
        raise NotImplementedError

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        raise NotImplementedError


class Offline(Side):
    name, stores = "`assemble`", False

    def push(self, prepared: Records) -> None:
        self._records = prepared

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        return assemble(self._records, mode=mode).samples


class Asynchronous(Side):
    """All of the rollout's pushes at once."""

    name = "`AsyncClient`"

    def __init__(self, stack: ExitStack, runner: asyncio.Runner, url: str) -> None:
        self._client, self._run = AsyncClient(url), runner.run
        stack.callback(lambda: runner.run(self._client.close()))

    def push(self, prepared: Records) -> None:
        async def at_once() -> None:
            await asyncio.gather(*map(self._client.push, prepared))

        self._run(at_once())

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        # Not as the task's result: Runner.run may take its repr, which for arrays is slow.
        found: list[Any] = []

        async def seal() -> None:
            found.extend((await self._client.seal(rollout_id, mode=mode)).samples)

        self._run(seal())
        return found


class Blocking(Side):
    def __init__(self, name: str, stack: ExitStack, url: str, as_lists: bool = False) -> None:
        self.name, self.spells_prompts = name, as_lists
        self._client = stack.enter_context(Client(url))

    def prepare(self, records: Records) -> Records:
        return orjson.loads(encoding.dumps(records)) if self.spells_prompts else records

    def push(self, prepared: Records) -> None:
        require(not self._client.push_many(prepared).rejected, "records were refused")

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        return self._client.seal(rollout_id, mode=mode).samples


class Http(Side):
    spells_prompts = True

    def __init__(self, stack: ExitStack, url: str, media_type: str) -> None:
        self.name, self._media_type = MEDIA_TYPES[media_type], media_type
        self._http = stack.enter_context(httpx.Client(base_url=url, timeout=None))

    def prepare(self, records: Records) -> bytes:
        if self._media_type == encoding.JSON:
            return encoding.dumps(records)
        return b"".join(encoding.dumps(record, self._media_type) for record in records)

    def push(self, prepared: bytes) -> None:
        self._http.post("/v1/captures", content=prepared, headers={"content-type": self._media_type}).raise_for_status()

    def seal(self, rollout_id: str, mode: str) -> list[Arrays]:
        binary = self._media_type == encoding.MSGPACK
        view, headers = {"mode": mode, "format": "samples"}, {"accept": encoding.MSGPACK if binary else encoding.JSON}
        reply = self._http.post(f"/v1/rollouts/{rollout_id}/seal", json=view, headers=headers)
        return ours.samples_in((msgpack.unpackb if binary else orjson.loads)(reply.content))


class CommandLine(Side):
    name, spells_prompts = "Command line", True

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._file = url, folder / "captures.jsonl"

    def prepare(self, records: Records) -> Path:
        self._file.write_bytes(b"".join(encoding.dumps(record, encoding.NDJSON) for record in records))
        return self._file

    def push(self, prepared: Path) -> None:
        self._run("push", str(prepared))

    def seal(self, rollout_id: str, mode: str) -> list[Arrays]:
        return ours.samples_in(orjson.loads(self._run("seal", rollout_id, "--mode", mode, "--output", "-")))

    def _run(self, *arguments: str) -> bytes:
        command = [sys.executable, "-m", "rollstitch", *arguments, "--url", self._url]
        return subprocess.run(command, check=True, capture_output=True).stdout


def cell(side: Side, shape: Shape, rollout: Rollout, repeats: int) -> str:
    if side.spells_prompts and sum(len(call.prompt) for call in rollout.calls) > MOST_SPELLED_TOKENS:
        return ""
    rounds = []
    for rollout_id in fresh_ids(repeats + 1):
        records = side.prepare([call.record(rollout_id) for call in rollout.calls[:: -1 if shape.reversed else 1]])
        pushing, _ = timed(side.push, records)
        sealing, samples = timed(side.seal, rollout_id, shape.mode)
        check(side.name, [rollout], [samples])
        rounds.append((pushing, sealing))
    push, seal = (statistics.median(times) * 1e3 for times in zip(*rounds[1:], strict=True))
    return f"{push:,.{int(push < 10)}f} / {seal:,.{int(seal < 10)}f}" if side.stores else f"{push + seal:,.1f}"


def sides(stack: ExitStack, folder: Path) -> Iterator[Side]:
    url = stack.enter_context(serving(folder / "store")).url
    on_redis = stack.enter_context(serving(stack.enter_context(one_server(folder)).url)).url
    runner = stack.enter_context(asyncio.Runner())
    yield Offline()
    yield Asynchronous(stack, runner, url)
    yield Blocking("`Client`", stack, url)
    yield Blocking("`Client`, Redis", stack, on_redis)
    yield Blocking("`Client`, lists", stack, url, as_lists=True)
    for media_type in MEDIA_TYPES:
        yield Http(stack, url, media_type)
    yield CommandLine(url, folder)


def interfaces(options: Options) -> Iterator[Cells]:
    """One rollout of each awkward shape, through each interface."""
    with ExitStack() as stack:
        chosen = list(sides(stack, options.new_store()))
        yield "Push / seal, ms", *(side.name for side in chosen)
        for shape in SHAPES[: options.scaled(len(SHAPES))]:
            rollout = shape.make(options.seed)
            yield shape.title, *(cell(side, shape, rollout, options.repeats) for side in chosen)
