import msgpack
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from rollstitch import AsyncClient, Rejected
from tests.support import call, codes, trained_tokens


def turn(number):
    return call(f"c{number}", range(1, 2 * number + 2), [2 * number + 2])


def count_http_pushes(client, monkeypatch):
    sent, push = [], client.connection.push
    monkeypatch.setattr(client.connection, "push", lambda body: sent.append(body) or push(body))
    return sent


async def test_a_steady_flow_leaves_http_and_still_hears_of_refusals(client, monkeypatch):
    by_http = count_http_pushes(client, monkeypatch)
    for number in range(30):
        await client.push(turn(number))
    with pytest.raises(Rejected, match="typo"):
        await client.push(turn(30) | {"typo": 1})
    assert len(by_http) == 8
    assert codes(await client.seal("r")) == ["call_refused"]


async def test_what_the_socket_acknowledged_survives_a_kill_and_the_flow_goes_on(start_server, tmp_path):
    server = start_server(tmp_path)
    async with AsyncClient(server.url) as client:
        for number in range(40):
            await client.push(turn(number))
            if number == 20:
                server.restart()
        assert trained_tokens(await client.seal("r")) == list(range(2, 82, 2))


async def test_pushes_go_by_http_where_no_socket_can_be_opened(client, monkeypatch):
    tries = []

    async def refused(*args, **options):
        tries.append(args)
        raise OSError

    monkeypatch.setattr(client.connection, "open_socket", refused)
    for number in range(40):
        await client.push(turn(number))
    assert len(tries) == 2
    assert len(trained_tokens(await client.seal("r"))) == 40


async def test_a_message_gets_its_report_and_text_closes_the_socket(server, run):
    async with connect(f"{server.url.replace('http', 'ws')}/v1/captures?run={run}") as socket:
        await socket.send(msgpack.packb(turn(0)) * 2)
        assert msgpack.unpackb(await socket.recv()) == {"accepted": 1, "duplicates": 1, "rejected": []}
        await socket.send("{}")
        with pytest.raises(ConnectionClosed, match="binary"):
            await socket.recv()
