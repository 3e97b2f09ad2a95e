"""Bodies in every encoding, however they are cut, and replies in the type that was asked for."""

import asyncio
import gzip

import pytest

from tests.service.wire import (
    JSON,
    MSGPACK,
    NDJSON,
    A,
    B,
    encoded,
    outcome,
    problem,
    seal,
    send,
    verdict,
)


@pytest.mark.parametrize("media_type", [JSON, NDJSON, MSGPACK])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_a_body_sent_byte_by_byte_keeps_the_good_records_beside_a_bad_one(http, media_type, encoding):
    body = encoded([A, 7, B], media_type)

    async def bytewise():
        for byte in gzip.compress(body) if encoding == "gzip" else body:
            yield bytes([byte])

    reply = await send(http, bytewise(), media_type, **{"content-encoding": encoding})
    assert outcome(reply) == (422, 2, 0, ["invalid_record"])
    assert reply.json()["rejected"][0]["index"] == 1
    assert verdict(await seal(http)) == [3, 5]


@pytest.mark.parametrize("media_type", [NDJSON, MSGPACK])
async def test_a_record_is_stored_while_its_stream_is_still_open(http, media_type):
    async def live():
        yield encoded([A], media_type)
        async with asyncio.timeout(20):
            assert verdict(await seal(http, dry_run=True, expected_calls=1, wait_seconds=10)) == [3]
        yield encoded([B], media_type)

    assert outcome(await send(http, live(), media_type)) == (200, 2, 0, [])


async def test_json_lines_read_the_same_as_people_save_them(http):
    saved = b"\xef\xbb\xbf" + encoded([A, B], NDJSON).replace(b"\n", b"\r\n \r\n").rstrip()
    assert outcome(await send(http, saved, NDJSON)) == (200, 2, 0, [])


async def test_damaged_gzip_stores_nothing(http):
    reply = await send(http, gzip.compress(encoded([A], NDJSON))[:-3], NDJSON, **{"content-encoding": "gzip"})
    assert problem(reply) == (400, "malformed_body")
    assert (await http.get("/v1/rollouts/r")).status_code == 404


@pytest.mark.parametrize(
    ("sent", "accept", "expected"),
    [
        (MSGPACK, "*/*", MSGPACK),
        (NDJSON, "*/*", JSON),
        (JSON, "", JSON),
        (JSON, MSGPACK, MSGPACK),
        (MSGPACK, f"{MSGPACK};q=0.1, {JSON}", JSON),
    ],
)
async def test_accept_picks_the_reply(http, sent, accept, expected):
    assert (await send(http, encoded([A], sent), sent, accept=accept)).headers["content-type"] == expected


async def test_what_cannot_be_served_is_a_problem_document(http):
    assert problem(await send(http, b"{}", "text/csv")) == (415, "unsupported_media_type")
    assert problem(await send(http, b"{}", JSON, accept="text/csv")) == (406, "not_acceptable")
    assert problem(await send(http, b"{}", JSON, **{"content-encoding": "br"})) == (415, "unsupported_encoding")
    assert problem(await http.get("/v1/nothing")) == (404, "route_not_found")
    assert problem(await http.put("/v1/captures")) == (405, "method_not_allowed")
    assert problem(await seal(http, mode="forest", format="response")) == (422, "invalid_request")
