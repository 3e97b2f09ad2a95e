"""Where a stream is cut never changes what is read from it."""

import msgpack
import pytest

from rollstitch.wire.framing import framer_for
from rollstitch.wire.parsing import Unreadable
from tests.service.wire import JSON, MSGPACK, NDJSON, A, B, encoded

RECORDS = [A | {"model": "é\u2028"}, B]


@pytest.mark.parametrize(
    ("media_type", "body"),
    [
        *((media_type, encoded(RECORDS, media_type)) for media_type in (JSON, NDJSON, MSGPACK)),
        (MSGPACK, msgpack.packb(RECORDS)),
        (NDJSON, b"\xef\xbb\xbf" + encoded(RECORDS, NDJSON).replace(b"\n", b"\r\n\r\n").rstrip()),
    ],
    ids=["json", "lines", "maps", "list", "saved lines"],
)
def test_a_stream_cut_at_any_byte_gives_the_same_records(media_type, body):
    for cut in range(len(body) + 1):
        framer = framer_for(media_type)
        assert framer.feed(body[:cut]) + framer.feed(body[cut:], last=True) == RECORDS


@pytest.mark.parametrize("media_type", [NDJSON, MSGPACK])
def test_a_stream_that_ends_inside_a_record_keeps_those_before_it(media_type):
    body = encoded([A, B], media_type).rstrip(b"\n")
    for cut in range(len(encoded([A], media_type)) + 1, len(body)):
        first, second = framer_for(media_type).feed(body[:cut], last=True)
        assert first == A
        assert isinstance(second, Unreadable)
