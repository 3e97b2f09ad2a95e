"""What a platform puts in the environment stops and misconfigures nothing. What a user puts there counts."""

import os
import subprocess
import sys

import httpx
import pytest

from rollstitch import AsyncClient, Client, Invalid
from rollstitch.capture.settings import CaptureSettings, ProxySettings
from rollstitch.server.proxy import SettingsWithProxy
from rollstitch.server.settings import Settings
from tests.capture.fake_vllm import FakeVllm
from tests.capture.support import ProxyProcess, agent_at, complete, serving, with_middleware
from tests.support import call, trained_tokens

FIELDS = [name.upper() for name in SettingsWithProxy.model_fields | ProxySettings.model_fields]
# As Kubernetes sets them for a Service, and Docker for a link.
LINK = {
    "NAME": "/trainer/rollstitch",
    "SERVICE_HOST": "127.0.0.9",
    "SERVICE_PORT": "9",
    "SERVICE_PORT_HTTP": "9",
    "PORT": "tcp://127.0.0.9:9",
    "PORT_9_TCP": "tcp://127.0.0.9:9",
    "PORT_9_TCP_ADDR": "127.0.0.9",
    "PORT_9_TCP_PORT": "9",
    "PORT_9_TCP_PROTO": "tcp",
    "ENV_ROLLSTITCH_STORE": "/data",
}
SERVICES = ["", "PROXY_", *(f"{name}_" for name in FIELDS), *(f"{name.rpartition('_')[0]}_" for name in FIELDS)]
LINKED = {f"ROLLSTITCH_{service}{name}": value for service in SERVICES for name, value in LINK.items()}
EMPTY = {f"ROLLSTITCH_{name}": "" for name in [*FIELDS, "TOKEN"] if not name.endswith("_TOKEN")}
in_either = pytest.mark.parametrize("variables", [LINKED, EMPTY], ids=["linked", "empty"])


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def all_settings():
    upstream = ["http://127.0.0.1:9"]
    return Settings(), CaptureSettings(), ProxySettings(upstream=upstream), SettingsWithProxy(upstream=upstream)


@in_either
def test_every_setting_keeps_its_default(monkeypatch, variables):
    defaults = all_settings()
    set_all(monkeypatch, variables)
    assert all_settings() == defaults


@in_either
async def test_the_server_the_proxy_and_the_middleware_capture(monkeypatch, start_server, tmp_path, variables):
    set_all(monkeypatch, variables)
    server = start_server(tmp_path)
    async with serving(FakeVllm()) as engine, with_middleware(FakeVllm(), server) as middleware:
        with ProxyProcess(server, "--upstream", engine) as proxy:
            for name, front in {"proxy": proxy.url, "middleware": middleware}.items():
                async with AsyncClient(server.url) as client, agent_at(client.base_url(front, name)) as agent:
                    await complete(agent, stream=False)
                    assert trained_tokens(await client.seal(name, wait_seconds=30))


def refusal_of_serve(tmp_path, *flags, **variables):
    command = [sys.executable, "-m", "rollstitch", "serve", "--store", tmp_path, *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    return done.stderr


def test_a_port_that_a_user_got_wrong_is_still_refused(tmp_path):
    assert "ROLLSTITCH_PORT" in refusal_of_serve(tmp_path, ROLLSTITCH_PORT="eighty")
    assert "--port" in refusal_of_serve(tmp_path, "--port", LINK["PORT"])


def test_an_empty_token_never_leaves_the_server_open(start_server, tmp_path):
    assert "ROLLSTITCH_PUSH_TOKEN is empty" in refusal_of_serve(tmp_path, "--port", "0", ROLLSTITCH_PUSH_TOKEN="")
    server = start_server(tmp_path, env={"ROLLSTITCH_READ_TOKEN": "", "ROLLSTITCH_TRAIN_TOKEN": "t" * 16})
    assert httpx.get(f"{server.url}/v1/runs", headers={"authorization": "Bearer"}).status_code == 401


async def test_clients_read_the_url_and_the_run_unless_given_them(monkeypatch, server, run):
    set_all(monkeypatch, {"ROLLSTITCH_URL": server.url, "ROLLSTITCH_RUN": run})
    async with AsyncClient() as client:
        assert (client.connection.url, client.connection.run) == (server.url, run)
        await client.push(call("a", [1], [2]))
    with Client() as blocking:
        assert trained_tokens(blocking.seal("r")) == [2]
    given = AsyncClient("http://127.0.0.1:9", "other").connection
    assert (given.url, given.run) == ("http://127.0.0.1:9", "other")
    with pytest.raises(Invalid, match="run is"):
        AsyncClient(run="")


def test_a_client_takes_empty_variables_as_not_set(monkeypatch):
    set_all(monkeypatch, EMPTY)
    connection = AsyncClient().connection
    assert (connection.url, connection.run, connection.credentials) == ("http://127.0.0.1:8470", "default", {})
