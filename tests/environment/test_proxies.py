"""A proxy that the environment names gets the requests for a remote service, and none for this machine."""

import asyncio
import json
import os
import re
import sys
from contextlib import suppress

import httpx
import pytest
from yarl import URL

from rollstitch import AsyncClient
from rollstitch.client.proxies import proxy_for
from tests.capture.fake_vllm import FakeVllm
from tests.capture.support import ProxyProcess, agent_at, complete, serving, with_middleware
from tests.support import call, trained_tokens

REMOTE = "rollstitch.internal.invalid"  # only the stand-in knows where this is
PROXY = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def service(start_server, tmp_path):
    return start_server(tmp_path / "store", "--allowed-host", REMOTE)


@pytest.fixture(params=["http_proxy", "ALL_PROXY"])
async def stand_in(request, monkeypatch, service):
    """A proxy that leads to ``service``, whatever it is asked for. Notes each request's method."""
    methods = []

    def forwarded(request_line):
        methods.append(request_line[1].decode())
        return request_line[1] + b" /"

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(re.sub(rb"^([A-Z]+) http://[^/]+/", forwarded, data))
        writer.close()

    async def relay(reader, writer):
        from_service, to_service = await asyncio.open_connection("127.0.0.1", service.port)
        await asyncio.gather(copy(reader, to_service), copy(from_service, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv(request.param, f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        yield methods


async def push_until_the_socket_is_used(url, monkeypatch):
    async with AsyncClient(url, retry_seconds=0) as client:
        by_http, push = [], client.connection.push
        monkeypatch.setattr(client.connection, "push", lambda body: by_http.append(body) or push(body))
        for number in range(12):
            await client.push(call(f"c{number}", range(1, 2 * number + 2), [2 * number + 2]))
        assert len(by_http) < 12
        assert len(trained_tokens(await client.seal("r"))) == 12


async def test_a_remote_service_is_reached_through_it_by_http_and_by_websocket(stand_in, service, monkeypatch):
    await push_until_the_socket_is_used(f"http://{REMOTE}:{service.port}", monkeypatch)
    assert set(stand_in) == {"POST", "GET"}


async def test_the_client_the_command_and_the_capture_layer_pass_it_by(stand_in, service, monkeypatch):
    await push_until_the_socket_is_used(service.url, monkeypatch)

    command = [sys.executable, "-m", "rollstitch", "push", "-", "--url", f"http://localhost:{service.port}"]
    process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
    await process.communicate(json.dumps(call("a", [1], [2], rollout_id="typed")).encode())
    assert process.returncode == 0

    async with serving(FakeVllm()) as engine, with_middleware(FakeVllm(), service) as middleware:
        with ProxyProcess(service, "--upstream", engine) as proxy:
            for name, front in {"proxy": proxy.url, "middleware": middleware}.items():
                direct = httpx.AsyncClient(trust_env=False)
                async with (
                    AsyncClient(service.url) as client,
                    agent_at(client.base_url(front, name), http_client=direct) as agent,
                ):
                    await complete(agent, stream=False)
                    assert trained_tokens(await client.seal(name, wait_seconds=30))
    assert stand_in == []


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.8.9.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0", "[::]", "LOCALHOST", "a.localhost."]
)
def test_every_name_of_this_machine_goes_direct(monkeypatch, host):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:9")
    assert proxy_for(URL(f"http://{host}:8470")) is None


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("http://notlocalhost", {"http_proxy": PROXY}, PROXY),
        ("http://a.invalid", {"http_proxy": "127.0.0.1:9"}, PROXY),
        ("http://a.invalid", {"http_proxy": "", "https_proxy": PROXY}, None),
        ("https://a.invalid", {"HTTPS_PROXY": PROXY, "all_proxy": "http://127.0.0.1:1"}, PROXY),
        ("http://a.b.invalid", {"http_proxy": PROXY, "no_proxy": "x, .b.invalid"}, None),
        ("http://a.invalid:8470", {"http_proxy": PROXY, "NO_PROXY": "a.invalid:8470"}, None),
        ("http://a.invalid:8470", {"http_proxy": PROXY, "no_proxy": "a.invalid:80"}, PROXY),
        ("http://[2001:db8::1]:8470", {"http_proxy": PROXY, "no_proxy": "2001:db8::1"}, None),
        ("http://a.invalid", {"http_proxy": PROXY, "no_proxy": "*"}, None),
    ],
)
def test_any_other_goes_by_the_usual_variables(monkeypatch, url, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(URL(url)) == expected
