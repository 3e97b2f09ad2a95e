"""The proxy reaches its upstreams' generating routes, and nothing else."""

import asyncio
import gzip
import subprocess
import sys
from collections import Counter

import aiohttp
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from rollstitch.capture.address import Address
from rollstitch.capture.proxy import upstream_of
from tests.capture.fake_vllm import KEY
from tests.capture.support import (
    AUTHORIZED,
    CHAT,
    dispositions,
    parsed,
    post,
    proxy_of,
    serving,
    url_of,
)


async def status_of(url, method, target):
    """Sends the target as it is written, which a client library would not."""
    host, port = url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(f"{method} {target} HTTP/1.1\r\nhost: {host}\r\ncontent-length: 2\r\n\r\n{{}}".encode())
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def test_only_generating_routes_and_models_are_served(proxy, engine):
    for method, target in [
        ("POST", "/v1/rollouts/r/seal"),
        ("GET", "/v1/rollouts/r/captures"),
        ("POST", "/rollouts/r/seal"),
        ("POST", "/rollouts/r/v1/rollouts/r/seal"),
        ("GET", "/rollouts/r/metrics"),
        ("POST", "/rollouts/r/v1/load_lora_adapter"),
        ("POST", "/v1/chat/completions/../../../sleep"),
        ("POST", "/rollouts/r/v1/chat/completions%2F..%2F..%2F..%2Fsleep"),
        ("POST", "/rollouts/r/rollouts/s/v1/chat/completions"),
        ("DELETE", "/v1/models"),
    ]:
        assert await status_of(proxy, method, target) == 404, target
    assert engine.requests == []
    assert await status_of(proxy, "GET", "/v1/models") == 401


async def test_the_upstream_gets_the_agents_key_and_not_the_services(proxy, engine, run, engine_listener):
    parsed(await post(f"{proxy}/runs/{run}/rollouts/r/v1/chat/completions?to=elsewhere", CHAT, {"host": "other"}))
    (request,) = engine.requests
    assert str(request.url) == f"{url_of(engine_listener)}/v1/chat/completions"
    assert request.headers.getlist("authorization") == [f"Bearer {KEY}"]
    assert "service-secret" not in str(request.headers.raw)


async def test_a_redirect_is_neither_followed_nor_relayed(proxy, engine, run, client):
    engine.response = RedirectResponse("/v1/completions")
    response = await post(f"{proxy}/runs/{run}/rollouts/r/v1/chat/completions", CHAT)
    assert (response.status_code, len(engine.requests)) == (502, 1)
    assert dispositions(await client.seal("r")) == ["cancelled"]


async def test_hundreds_of_streams_are_open_at_once(proxy, engine, run, client):
    engine.pause_at, ids = 2, [f"r{number}" for number in range(200)]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=AUTHORIZED) as http:
        urls = [f"{client.base_url(proxy, id_)}/chat/completions" for id_ in ids]
        replies = await asyncio.gather(*(http.post(url, json=CHAT | {"stream": True}) for url in urls))
        assert len(engine.requests) == len(ids)
        engine.resume.set()
        await asyncio.gather(*(reply.read() for reply in replies))
    assert not any(trajectory.mask_sample for trajectory in await client.seal_batch(ids))


def test_rollouts_spread_evenly_and_only_a_removed_upstreams_move():
    upstreams = [f"http://engine-{number}" for number in range(4)]
    homes = {address: upstream_of(address, upstreams) for address in (Address("a", str(n), 0, "") for n in range(2000))}
    assert all(400 < count < 600 for count in Counter(homes.values()).values())
    remaining = upstreams[:0:-1]
    assert all(upstream_of(address, remaining) == home for address, home in homes.items() if home in remaining)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--upstream: Field required"),
        (["--upstream", "engine:8000"], "--upstream: "),
        (["--upstream", "http://me:key@127.0.0.1:1"], "has credentials"),
        (["--upstream", "http://127.0.0.1:1", "--engine", "sglang", "--routes"], "set --route-shape"),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    result = subprocess.run([sys.executable, "-m", "rollstitch", "proxy", *flags], capture_output=True, text=True)
    assert result.returncode == 2
    assert words in result.stderr


async def test_a_body_outside_any_rollout_goes_on_as_it_came(server):
    async def echo(request):
        return Response(request.headers["content-encoding"].encode() + await request.body())

    body, engine = gzip.compress(b"{}"), Starlette(routes=[Route("/v1/completions", echo, methods=["POST"])])
    async with serving(engine) as upstream, proxy_of(server, upstream, max_request_mb=1) as url:
        response = await post(f"{url}/v1/completions", headers={"content-encoding": "gzip"}, content=body)
        assert response.content == b"gzip" + body
        assert (await post(f"{url}/v1/completions", content=bytes(2**20 + 1))).status_code == 413
