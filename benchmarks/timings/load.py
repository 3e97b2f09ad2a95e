"""What the server's work costs when it is not at ease: past its cache, beside a heavy request, and under a crowd."""

import asyncio
import math
import shutil
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgpack

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, milliseconds
from benchmarks.harness.rounds import Figures, Options, fresh_ids, medians, timed
from benchmarks.harness.servers import Server, probing, reply_to, serving, used_bytes, wait_until
from benchmarks.harness.workloads import LONG, ROUTES, SHORT, Rollout, check, generate, one_rollout, require
from benchmarks.timings import evidence
from rollstitch import AsyncClient
from rollstitch.evidence import tables
from rollstitch.evidence.document import Evidence
from rollstitch.store.opening import open_store
from rollstitch.wire import encoding

CROWD = 128
EARLY, LATE = range(50, 100), range(950, 1000)  # the turns that stand for turn 100 and turn 1,000
_PROBE_PAUSE, _IDLE_SECONDS, _PUSHES_AT_ONCE = 0.002, 5, 256


async def cold(options: Options) -> AsyncIterator[Row]:
    """Server CPU for a push at turn 1,000 against turn 100, where no server can keep its rollouts in memory."""
    crowd = options.scaled(CROWD)
    cases = {
        f"{crowd} rollouts that outgrow the cache": await _outgrow_the_cache(options, crowd),
        "two servers that race on one rollout": (await medians({"": partial(_race, options)}, options.repeats))[""],
    }
    for case, figures in cases.items():
        early, late = figures["early"], figures["late"]
        name = f"server CPU a push at turn 1,000, against turn 100: {case}"
        yield Row(name, f"{late * 1e6:,.0f} µs", f"{early * 1e6:,.0f} µs", late / early, targets.COLD)


async def _cpu_a_push(servers: list[Server], push: Callable[[range], Awaitable[None]], a_turn: int) -> Figures:
    figures, done = {}, 0
    for name, turns in {"early": EARLY, "late": LATE}.items():
        await push(range(done, turns.start))
        before = sum(server.cpu_seconds() for server in servers)
        await push(turns)
        figures[name] = (sum(server.cpu_seconds() for server in servers) - before) / (len(turns) * a_turn)
        done = turns.stop
    return figures


async def _outgrow_the_cache(options: Options, crowd: int) -> Figures:
    """The cache holds them all at turn 100, and by turn 1,000 is smaller than their ids alone."""
    rollouts = ours.named(crowd, generate(LONG, options.seed))
    cache_mb = max(crowd * LONG.final_tokens * 4 // 2**20 - 1, 1)
    with serving(options.new_store(), "--cache-mb", str(cache_mb)) as server:
        async with AsyncClient(server.url) as client:
            figures = await _cpu_a_push([server], partial(ours.push_interleaved, client, rollouts), crowd)
            await ours.consume(client, rollouts)
    return figures


async def _race(options: Options) -> Figures:
    """Two agents share a rollout. Each has a chain and a server of its own, and at each turn both push at once."""

    async def push(turns: range) -> None:
        for turn in turns:
            await asyncio.gather(one.push(chains[0].delta(turn, "r")), other.push(chains[1].delta(turn, "r")))

    store, chains = options.new_store(), generate(replace(LONG, at_once=2), options.seed)
    chains[1] = replace(chains[1], calls=[replace(call, id=f"{call.id}-other") for call in chains[1].calls])
    with serving(store) as first, serving(store) as second:
        async with AsyncClient(first.url, retry_seconds=0) as one, AsyncClient(second.url, retry_seconds=0) as other:
            figures = await _cpu_a_push([first, second], push, len(chains))
            whole = Rollout([], [chain.expected[0] for chain in chains])
            ours.check_trajectories([whole], [await one.seal("r", mode="forest")])
    return figures


async def stall(options: Options) -> AsyncIterator[Row]:
    """The worst small push during one heavy request, against that request's own time."""
    calls, rollouts, gigabytes = options.scaled(50_000), options.scaled(100) * evidence.SEALED, 2 * options.scale
    json_mb, msgpack_mb = options.scaled(25), options.scaled(250)
    heavy = {
        "seal": (f"a {calls:,}-call seal", partial(_long_seal, calls)),
        "json": (f"a {json_mb} MB JSON record", partial(_large_record, json_mb, encoding.JSON)),
        "msgpack": (f"a {msgpack_mb} MB msgpack record", partial(_large_record, msgpack_mb, encoding.MSGPACK)),
        "delete": (f"deleting {gigabytes:g} GB", partial(_deletion, gigabytes)),
        "extract": (f"an evidence extract of {rollouts:,} rollouts", partial(_extract, rollouts)),
    }
    for key, (name, one_round) in heavy.items():
        if options.workloads is not None and key not in options.workloads:
            continue
        store = options.new_store()
        with serving(store) as server:
            async with AsyncClient(server.url) as client:
                sides = {"": partial(one_round, _Stage(server, client, store, options.seed))}
                figures = (await medians(sides, options.repeats))[""]
        shutil.rmtree(store)
        shown = milliseconds(figures["worst"]), milliseconds(figures["own"])
        yield Row(f"worst small push during {name}, against its own time", *shown, figures["ratio"], targets.STALL)


@dataclass(frozen=True, slots=True)
class _Stage:
    server: Server
    client: AsyncClient
    store: Path
    seed: int

    def beside_pushes(self, *request: Any) -> tuple[Figures, bytes]:
        """The request's time ends with its reply's last byte, so no client's decoding pads it."""
        with probing(_small_pushes, self.server) as pushes:
            own, reply = timed(lambda: reply_to(self.server.ask(*request)))
        return {"worst": max(pushes), "own": own, "ratio": max(pushes) / own}, reply


def _small_pushes(http: HTTPConnection) -> Iterator[float]:
    def push(body: bytes) -> bytes:
        http.request("POST", "/v1/captures?run=small", body, {"content-type": encoding.MSGPACK})
        return http.getresponse().read()

    call = one_rollout(SHORT, seed=0).calls[0]
    while True:
        seconds, report = timed(push, encoding.pack(call.record(uuid.uuid4().hex)))
        require(msgpack.unpackb(report).get("accepted") == 1, f"a small push was refused: {report!r}")
        yield seconds
        time.sleep(_PROBE_PAUSE)


async def _long_seal(calls: int, stage: _Stage) -> Figures:
    rollout = one_rollout(LONG, stage.seed, turns=calls, generated=12, added=12)
    path = f"/v1/rollouts/{await ours.load(stage.client, rollout)}/seal"
    figures, reply = stage.beside_pushes("POST", path, encoding.pack({"format": "samples"}))
    check("rollstitch", [rollout], [ours.samples_in(msgpack.unpackb(reply))])
    return figures


async def _large_record(size_mb: int, media_type: str, stage: _Stage) -> Figures:
    def record_of(tokens: int) -> tuple[Rollout, bytes]:
        rollout = one_rollout(ROUTES, stage.seed, turns=1, first_prompt=tokens - 1, generated=1)
        return rollout, encoding.dumps(rollout.calls[0].record(rollout_id), media_type)

    (rollout_id,) = fresh_ids(1)
    rollout, body = record_of(size_mb * 10**9 // len(record_of(1000)[1]))
    figures, _ = stage.beside_pushes("POST", "/v1/captures", body, media_type)
    await ours.consume(stage.client, [(rollout_id, rollout)])
    return figures


async def _deletion(gigabytes: float, stage: _Stage) -> Figures:
    rollout = one_rollout(ROUTES, stage.seed)
    for _ in range(math.ceil(gigabytes * 1e9 / rollout.expected[0].routed_experts.nbytes)):
        await ours.load(stage.client, rollout)
    before = used_bytes(stage.store)
    figures, _ = stage.beside_pushes("DELETE", "/v1/runs/default")
    require(not (await stage.client.rollouts()).rollouts, "rollouts outlived their run")
    require(before - used_bytes(stage.store) > 0.9e9 * gigabytes, "the deletion left its bytes in the store")
    return figures


async def _extract(size: int, stage: _Stage) -> Figures:
    if not (await stage.client.rollouts()).rollouts:
        with closing(open_store(str(stage.store))) as store:
            await evidence.fill(stage.server, store, stage.seed, size)
    request = encoding.pack({"cohort_label": "all", "stage": "rl"})
    figures, reply = stage.beside_pushes("POST", f"/v1/evidence/extract?run={size}", request)
    evidence.check_tables(tables(Evidence.from_bytes(msgpack.unpackb(reply)), SHORT.turns), size)
    return figures


async def waiting(options: Options) -> AsyncIterator[Row]:
    """Server CPU while seals wait for their last calls. Then the calls come, and none may be turned away."""
    for size in (options.scaled(1024), options.scaled(4096)):
        rollouts = ours.named(size, generate(SHORT, options.seed))
        with serving(options.new_store()) as server:
            async with AsyncClient(server.url) as client:
                await ours.push_interleaved(client, rollouts, range(SHORT.turns - 1))
            share, refused = _wait_and_complete(server, rollouts)
        yield Row(f"server CPU with {size:,} seals waiting", f"{share:.4f} of a core", "", share, targets.WAITING)
        yield Row("pushes that they wait for and that get 429", f"{refused:,}", "", refused, targets.NO_FAULTS)


def _wait_and_complete(server: Server, rollouts: ours.Named) -> tuple[float, int]:
    request = encoding.pack({"expected_calls": SHORT.turns, "wait_seconds": 600, "format": "samples"})
    seals = [server.ask("POST", f"/v1/rollouts/{rollout_id}/seal", request) for rollout_id, _ in rollouts]
    wait_until(lambda: server.metric("buffered_bytes") == len(seals) * len(request), "every seal to arrive")
    time.sleep(1)  # for each one's first look at its rollout
    before = server.cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    share = (server.cpu_seconds() - before) / _IDLE_SECONDS

    unsent, refused = [encoding.pack(rollout.delta(SHORT.turns - 1, id_)) for id_, rollout in rollouts], 0
    while sending := unsent[:_PUSHES_AT_ONCE]:
        del unsent[:_PUSHES_AT_ONCE]
        for body, asked in [(body, server.ask("POST", "/v1/captures", body)) for body in sending]:
            with closing(asked):
                status = asked.getresponse().status
            require(status in (200, 429), f"a push got {status}")
            if status == 429:
                refused += 1
                unsent.append(body)
    delivered = [ours.samples_in(msgpack.unpackb(reply_to(seal))) for seal in seals]
    check("rollstitch", [rollout for _, rollout in rollouts], delivered)
    return share, refused
