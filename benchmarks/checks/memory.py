"""Callers that ask for much, stall, hang up or crowd in. The server's memory must stay within its settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, closing, suppress

import msgpack
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, megabytes
from benchmarks.harness.rounds import Options
from benchmarks.harness.servers import Server, reply_to, serving, wait_until
from benchmarks.harness.workloads import AGENT, ROUTES, Rollout, check, generate, one_rollout, require
from rollstitch import AsyncClient
from rollstitch.wire import encoding


async def memory(options: Options) -> AsyncIterator[Row]:
    """The peak of a newly started server under each kind of caller, who all get exact answers in the end."""
    batch, stalled, gone, sockets = map(options.scaled, (4096, 100, 160, 500))
    store, large = options.new_store(), one_rollout(ROUTES, options.seed)
    rollouts = ours.named(batch, generate(AGENT, options.seed))
    async with ours.connected(store) as client:
        records = (rollout.delta(turn, rollout_id) for rollout_id, rollout in rollouts for turn in range(AGENT.turns))
        require(not (await client.push_many(records)).rejected, "rollstitch refused records")
        sealed = await client.seal(await ours.load(client, large))
    path = f"/v1/rollouts/{sealed.rollout_id}/trajectory?format=samples"

    with serving(store) as server:
        _seal_as_one_batch(server, rollouts)
        yield _peak(server, f"a seal batch of {batch:,} `agent` rollouts", targets.MEMORY)
    with serving(store) as server:
        with ExitStack() as readers:
            for _ in range(stalled):
                readers.enter_context(closing(server.ask("GET", path)))
            _read(server, path, large)  # it waits its turn, behind them all
        yield _peak(server, f"{stalled} stalled readers of a 20 MB trajectory", targets.MEMORY)
    with serving(store) as server:
        for _ in range(gone):
            with closing(server.ask("GET", path)) as reader, reader.getresponse() as reply:
                require(reply.status == 200 and len(reply.read(1000)) == 1000, "a trajectory did not begin")
        _read(server, path, large)
        yield _peak(server, f"{gone} hang-ups on a 20 MB trajectory", targets.MEMORY)
    with serving(store, "--max-buffer-mb", "64") as server:
        kept = await _push_over_sockets(server, sockets, options.seed)
        name = f"{sockets} WebSockets that each send 1 MB, under `--max-buffer-mb 64` ({kept} are let in)"
        yield _peak(server, name, targets.MEMORY_WITH_SMALL_BUFFERS)


def _peak(server: Server, name: str, target: targets.Target) -> Row:
    wait_until(lambda: server.metric("buffered_bytes") == 0, "the server to let go of its buffers")
    return Row(name, megabytes(server.peak_memory()), "", server.peak_memory() / 1e6, target)


def _seal_as_one_batch(server: Server, rollouts: ours.Named) -> None:
    request = {"rollouts": [{"rollout_id": rollout_id} for rollout_id, _ in rollouts], "format": "samples"}
    with closing(server.ask("POST", "/v1/batches", encoding.pack(request))) as asked, asked.getresponse() as reply:
        require(reply.status == 200, f"the batch got {reply.status}")
        values = msgpack.Unpacker(reply)
        opening = values.read_map_header(), values.unpack(), values.read_array_header()
        require(opening == (1, "trajectories", len(rollouts)), f"the batch begins with {opening}")
        for _, rollout in rollouts:
            check("rollstitch", [rollout], [ours.samples_in(values.unpack())])


def _read(server: Server, path: str, rollout: Rollout) -> None:
    check("rollstitch", [rollout], [ours.samples_in(msgpack.unpackb(reply_to(server.ask("GET", path))))])


async def _push_over_sockets(server: Server, count: int, seed: int) -> int:
    """Returns how many were let in. Those stay open, and the others push over HTTP, as the client would."""
    rollouts = ours.named(count, [one_rollout(ROUTES, seed, turns=1, first_prompt=2200)])
    url, sockets = f"{server.url.replace('http', 'ws', 1)}/v1/captures", []
    async with AsyncExitStack() as stack:
        for _ in range(count):
            with suppress(InvalidStatus):
                sockets.append(await stack.enter_async_context(connect(url, proxy=None, compression=None)))
        messages = (encoding.pack(rollout.delta(0, rollout_id)) for rollout_id, rollout in rollouts)
        await asyncio.gather(*(socket.send(next(messages)) for socket in sockets))
        for socket in sockets:
            await socket.recv()
        for message in messages:
            reply_to(server.ask("POST", "/v1/captures", message))
        async with AsyncClient(server.url) as client:
            await ours.consume(client, rollouts)
    return len(sockets)
