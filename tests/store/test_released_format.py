"""A store written in a released format opens whole. Never write its file again: add a migration instead."""

import gzip
from contextlib import closing
from pathlib import Path

import apsw
import msgpack
import pytest

from rollstitch import Client, assemble
from rollstitch.store.protocol import FORMAT_VERSION
from rollstitch.store.sqlite.file import FILE_NAME
from rollstitch.wire import encoding
from tests.store.format_1 import HEAD, chain
from tests.support import call, codes, trained_tokens


def written(name):
    return gzip.decompress((Path(__file__).parents[1] / "data" / name).read_bytes())


def test_an_embedded_store_of_format_1_opens_whole_and_is_raised_to_this_format(start_server, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(written("store-format-1.sqlite3.gz"))
    assert_whole(start_server(tmp_path))
    with closing(apsw.Connection(str(tmp_path / FILE_NAME))) as db:
        assert db.pragma("user_version") == FORMAT_VERSION > 1


@pytest.mark.parametrize("backend", ["redis", "cluster"])
def test_a_redis_store_of_format_1_opens_whole_and_is_raised_to_this_format(start_server, empty_redis, backend):
    from rollstitch.store.redis.connection import RedisConnection

    url = empty_redis(backend).url
    with RedisConnection(url).client as redis:
        for command in msgpack.unpackb(written("store-format-1.redis.msgpack.gz")):
            redis.execute_command(*command)
        before = redis.hgetall("rollstitch:meta")
        assert before[b"format"] == b"1"
        assert_whole(start_server(url))
        assert redis.hgetall("rollstitch:meta") == before | {b"format": b"%d" % FORMAT_VERSION}


def assert_whole(server):
    with Client(server.url) as client:
        sealed = client.trajectory("sealed")
        # Its head contradicts its token's logprob. A push of that is refused now, but what is stored stays.
        begin, first, second = chain("sealed")
        head, sealed.samples[0].top_logprobs = sealed.samples[0].top_logprobs, None
        assert (head.ids.tolist(), head.logprobs.tolist()) == (HEAD["ids"], HEAD["logprobs"])
        sealed.samples[0].turns[0].carried.remove("top_logprobs")
        expected = assemble([begin, first | {"top_logprobs": None}, second], reward=0.5)
        assert encoding.dumps(sealed.samples) == encoding.dumps(expected.samples)
        assert sealed.samples[0].routed_experts.tolist() == [[[1, 300]], [[2, 3]], [[4, 5]]]
        assert client.captures("sealed").records[2].generation_log_probs.tolist() == [-0.1]

        retired = client.rollout("retired")
        assert (retired.state, retired.reward, [each.disposition for each in retired.calls]) == (
            "retired",
            0.5,
            ["trained"] * 2,
        )
        assert client.push_many(chain("retired")[::2] + chain("sealed")[::2]).duplicates == 4

        masked = client.rollout("r")
        assert codes(masked) == ["call_lost", "call_refused", "conflicting_capture", "multiple_roots"]
        assert ([each.position for each in masked.breaks], len(masked.refusals)) == ([2], 1)
        assert [each.rollout_id for each in client.rollouts(task_id="t", masked=False).rollouts] == [
            "sealed",
            "retired",
        ]

        client.push(call("a", [1], [2], rollout_id="open"))
        assert trained_tokens(client.seal("open")) == [2, 4]
