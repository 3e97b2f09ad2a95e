"""The proxy's processes, on their own and beside the service."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from rollstitch import AsyncClient
from tests.capture.support import CHAT, captured, metric, parsed, post, serving, until, url_of
from tests.support import codes, trained_tokens

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TRAIN_TOKEN = "a-token-of-the-trainer"


@contextmanager
def command(*arguments, servers=1, **variables):
    """The process, and the URL of each of its servers."""
    words = [sys.executable, "-m", "rollstitch", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | variables, "start_new_session": True}
    with subprocess.Popen(words, **options) as process:
        try:
            yield process, *(process.stdout.readline().split()[-1] for _ in range(servers))
        finally:
            process.kill()


def children_of(process):
    return [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]


def workers_of(process):
    return [pid for pid in children_of(process) if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


async def ended(pids):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    await until(lambda: asyncio.to_thread(lambda: not any(map(is_running, pids))))


async def refuses_connections(url):
    try:
        await post(f"{url}/healthz", method="GET")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_workers_share_a_port_and_their_metrics_and_none_is_lost_or_left(server, engine, client, tmp_path):
    async with serving(engine) as upstream:
        flags = "--port", 0, "--url", server.url, "--upstream", upstream, "--workers", 2, "--continuation", "exact"
        with command("proxy", *flags, TMPDIR=str(tmp_path), ROLLSTITCH_WORKERS="9") as (process, url):
            first, second = workers_of(process)
            for idle in (first, second):
                with frozen(idle):
                    await captured(client, url, CHAT, rollout_id=f"r{idle}")
            engine.pause_at = 0
            with frozen(second):
                doomed = asyncio.create_task(post(f"{client.base_url(url, 'r')}/chat/completions", CHAT))
                await engine.paused.wait()
            with frozen(first):
                assert await metric(url, "calls_in_flight") == 1
            os.kill(first, signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                await doomed
            engine.pause_at = None
            with frozen(second):
                await captured(client, url, CHAT, rollout_id="later")
            assert await metric(url, "continuation_calls_total") == 3
            assert await metric(url, "calls_total", outcome="captured") == 3
            assert (await metric(url, "calls_in_flight"), await metric(url, "upstream_up")) == (0, 1)
            children = children_of(process)
            process.kill()
            await ended(children)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("workers", "stop"), [(1, os.kill), (2, os.kill), (2, os.killpg)])
async def test_a_stopped_proxy_finishes_its_calls(server, engine, client, workers, stop):
    engine.pause_at = 2
    async with serving(engine) as upstream:
        flags = "--port", 0, "--url", server.url, "--upstream", upstream, "--workers", workers
        with command("proxy", *flags) as (process, url):
            call = asyncio.create_task(post(f"{client.base_url(url, 'r')}/chat/completions", CHAT | {"stream": True}))
            await engine.paused.wait()
            stop(process.pid, signal.SIGTERM)
            await until(lambda: refuses_connections(url))
            engine.resume.set()
            assert parsed(await call)[-1] == "[DONE]"
            assert await asyncio.to_thread(process.wait) == 0
    assert trained_tokens(await client.seal("r"))


@pytest.mark.parametrize(("drain_seconds", "signals", "masks"), [(0, 1, []), (3600, 2, ["call_missing"])])
async def test_a_call_that_outlasts_the_wait_is_cancelled_or_masks(
    server, engine, client, drain_seconds, signals, masks
):
    async with serving(engine) as upstream:
        flags = "--port", 0, "--url", server.url, "--upstream", upstream, "--drain-seconds", drain_seconds
        with command("proxy", *flags, "--workers", 2) as (process, url):
            await captured(client, url, CHAT)
            engine.pause_at = 0
            call = asyncio.create_task(post(f"{client.base_url(url, 'r')}/chat/completions", CHAT))
            await engine.paused.wait()
            for _ in range(signals):
                process.terminate()
                await until(lambda: refuses_connections(url))
            assert await asyncio.to_thread(process.wait) == 0
            with suppress(httpx.TransportError):
                assert (await call).status_code == 500
    assert codes(await client.seal("r")) == masks


async def test_one_command_serves_both_and_stores_the_last_call_before_it_stops(engine, start_server, tmp_path):
    async with serving(engine) as upstream:
        flags = "--store", tmp_path, "--port", 0, "--proxy-port", 0, "--upstream", upstream, "--heads", 2
        variables = {"ROLLSTITCH_TRAIN_TOKEN": TRAIN_TOKEN, "ROLLSTITCH_URL": upstream, "ROLLSTITCH_TOKEN": "wrong"}
        with command("serve", *flags, servers=2, **variables) as (process, _, url):
            engine.pause_at = 2
            call = asyncio.create_task(post(f"{url}/rollouts/r/v1/chat/completions", CHAT | {"stream": True}))
            await engine.paused.wait()
            assert (await post(f"{url}/readyz", method="GET")).status_code == 200
            children = children_of(process)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            await until(lambda: refuses_connections(url))
            engine.resume.set()
            assert parsed(await call)[-1] == "[DONE]"
            assert await asyncio.to_thread(process.wait) == 0
            await ended(children)
    async with AsyncClient(start_server(tmp_path).url) as client:
        capture = (await client.captures("r")).records[-1]
        assert capture.top_logprobs is not None and capture.metadata["continuation"]["outcome"] == "first_turn"
        assert trained_tokens(await client.seal("r"))


def test_the_services_address_does_not_move_the_proxy(tmp_path, closed_port):
    flags = "--store", tmp_path, "--port", 0, "--proxy-port", 0, "--upstream", url_of(closed_port)
    with command("serve", *flags, "--host", "127.0.0.2", servers=2) as (process, service, proxy):
        assert service.startswith("http://127.0.0.2:") and proxy.startswith("http://127.0.0.1:")
        assert httpx.get(f"{proxy}/readyz").json()["error"]["code"] == "no_upstream"
        process.terminate()
        assert process.wait() == 0


def test_a_proxy_port_in_use_names_its_flag(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", "0", "--proxy-port", str(taken.getsockname()[1]), f"--upstream={url_of(taken)}"]
        done = subprocess.run([sys.executable, "-m", "rollstitch", "serve", *flags], capture_output=True, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert b"choose another --proxy-host or --proxy-port" in done.stderr


def test_the_service_alone_loads_no_proxy(start_server, tmp_path):
    with (tmp_path / "imports").open("w") as log:
        start_server(tmp_path / "store", env={"PYTHONPROFILEIMPORTTIME": "1"}, stderr=log).stop()
    loaded = set(re.findall(r"\| +([\w.]+)$", (tmp_path / "imports").read_text(), re.MULTILINE))
    assert "rollstitch.server.app" in loaded
    assert not loaded & {"aiohttp", "rollstitch.capture.settings", "rollstitch.capture.middleware"}


def test_a_flag_of_the_proxy_asks_for_an_upstream(tmp_path):
    serve = [sys.executable, "-m", "rollstitch", "serve", "--port", "0", "--continuation", "off"]
    done = subprocess.run(serve, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "rollstitch: --upstream: Field required\n")
