"""What capturing adds to a call. The engine takes no time, and the service is a real process."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from functools import partial
from typing import Any

import orjson

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Cells, Row, milliseconds
from benchmarks.harness.rounds import Figures, Options, Stopwatch, fresh_ids, medians, timed
from benchmarks.harness.servers import serving
from benchmarks.harness.workloads import AGENT, HEADS, Call, Rollout, check, expected_sample, one_rollout
from benchmarks.peers.engine import Exchange, engine, exchange_for
from rollstitch import AsyncClient, assemble
from rollstitch.capture.engines import ReplyReader
from rollstitch.capture.middleware import CaptureMiddleware


async def capture(options: Options) -> AsyncIterator[Row]:
    """The time that the middleware adds to the median call of a rollout.

    The baseline is one orjson parse of the same reply (of each event, in a stream), plus two pushes by the client:
    a `begin`, and the capture as numpy arrays.
    """
    for workload in options.chosen(AGENT, HEADS):
        rollout = one_rollout(workload, options.seed)
        for stream in (False, True):
            exchanges = [exchange_for(call, stream) for call in rollout.calls]
            with serving(options.new_store()) as server:
                app = CaptureMiddleware(engine, url=server.url, run="default", engine="vllm", heads=workload.head_size)
                async with AsyncClient(server.url) as client:
                    sides = {
                        "ours": partial(captured, app, client, rollout, exchanges),
                        "baseline": partial(baseline, client, rollout, exchanges),
                    }
                    figures = await medians(sides, options.repeats)
                await app.close()
            added, parse, pushes = figures["ours"]["added"], *figures["baseline"].values()
            yield Row(
                f"capture `{workload.name}`, {'streamed' if stream else 'plain'}: added to a call",
                milliseconds(added),
                f"{milliseconds(parse)} to parse, {milliseconds(pushes)} to push",
                added / (parse + pushes),
                targets.CAPTURE,
            )


async def call_through(app, rollout_id: str, exchange: Exchange) -> None:
    unread = [{"type": "http.request", "body": exchange.request}]

    async def receive() -> dict:
        return unread.pop() if unread else await asyncio.Future()

    async def send(_: dict) -> None:
        pass

    path = f"/rollouts/{rollout_id}/v1/chat/completions"
    await app({"type": "http", "method": "POST", "path": path, "headers": [], "exchange": exchange}, receive, send)


async def seconds_of(work: Awaitable) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def captured(app: CaptureMiddleware, client: AsyncClient, rollout: Rollout, exchanges: list[Exchange]) -> Figures:
    (id_,) = fresh_ids(1)
    with Stopwatch(1).phase("rollout"):
        added = [
            await seconds_of(call_through(app, id_, each)) - await seconds_of(call_through(engine, id_, each))
            for each in exchanges
        ]
    ours.check_trajectories([rollout], [await client.seal(id_)])
    return {"added": statistics.median(added)}


async def baseline(client: AsyncClient, rollout: Rollout, exchanges: list[Exchange]) -> Figures:
    async def parse(exchange: Exchange) -> None:
        for document in exchange.documents:
            orjson.loads(document)

    async def push(call: Call) -> None:
        await client.push({"kind": "begin", "rollout_id": id_, "model_call_id": call.id})
        await client.push(call.record(id_))

    (id_,) = fresh_ids(1)
    with Stopwatch(1).phase("rollout"):
        times = [
            (await seconds_of(parse(exchange)), await seconds_of(push(call)))
            for call, exchange in zip(rollout.calls, exchanges, strict=True)
        ]
    ours.check_trajectories([rollout], [await client.seal(id_)])
    parses, pushes = zip(*times, strict=True)
    return {"parse": statistics.median(parses), "pushes": statistics.median(pushes)}


def readers(options: Options) -> Iterator[Cells]:
    """The vLLM reader, against one JSON parse of a reply with 30,000 prompt ids and 400 generated tokens."""
    yield "Reply", "One `orjson` parse", "Reading"
    for stream in (False, True):
        for workload in options.chosen(AGENT, HEADS):
            (call,) = one_rollout(workload, options.seed, turns=1, first_prompt=30_000).calls
            exchange = exchange_for(call, stream)
            rounds = [_parse_and_read(call, exchange) for _ in range(20 * options.repeats)]
            name = f"{'Streamed' if stream else 'Plain'}, {'top-20' if workload.head_size else 'no'} heads"
            yield name, *(milliseconds(statistics.median(times)) for times in zip(*rounds, strict=True))


def _parse_and_read(call: Call, exchange: Exchange) -> tuple[float, float]:
    def read() -> list[Any]:
        reader = ReplyReader("vllm", request)
        for event in events:
            reader.add(event)
        return reader.captures("rollout", "call")

    request = orjson.loads(exchange.request)
    parsing, events = timed(lambda: [orjson.loads(document) for document in exchange.documents])
    reading, captures = timed(read)
    check("the reader", [Rollout([call], [expected_sample([call], None)])], [assemble(captures).samples])
    return parsing, reading
