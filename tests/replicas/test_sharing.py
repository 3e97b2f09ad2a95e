"""Servers that share a store are interchangeable."""

from benchmarks.checks.races import FAULTS, race
from benchmarks.harness.servers import replicas_of
from tests.service.wire import chat
from tests.support import trained_tokens


async def test_servers_that_start_at_once_each_serve_any_rollout(location):
    async with replicas_of(location, 3) as (_, clients):
        assert len({(await client.runs()).store_id for client in clients}) == 1
        for turn, record in enumerate(chat(9)):
            await clients[turn % 3].push(record)
        sealed = await clients[0].seal("r")
        assert trained_tokens(sealed) == trained_tokens(await clients[1].trajectory("r")) == list(range(5000, 5009))
        assert await clients[2].retire(sealed) == [True]
        assert (await clients[0].rollout("r")).state == "retired"

        await clients[1].open("r", attempt=1)
        await clients[0].push(next(chat(1)) | {"attempt": 1})
        assert trained_tokens(await clients[2].seal("r")) == [5000]


async def test_replicas_that_take_turns_read_each_entry_once(empty_redis):
    redis = empty_redis()

    def bytes_read():
        return redis.nodes[0].client.info("stats")["total_net_output_bytes"]

    records, marks = list(chat(120)), []
    async with replicas_of(redis.url, 2) as (_, clients):
        for turn, record in enumerate(records):
            if turn % 40 == 0:
                marks.append(bytes_read())
            await clients[turn % 2].push(record)
        assert bytes_read() - marks[2] < 1.5 * (marks[1] - marks[0])


async def test_a_snapshot_holds_exactly_the_captures_that_either_server_acknowledged(location):
    figures = await race(location, rollouts=20)
    assert [name for name in FAULTS if figures[name]] == []
    assert figures["sealed between their pushes"]
