"""Servers for the capture tests, and short ways to act as an agent."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext

import httpx
import uvicorn
from openai import AsyncOpenAI
from prometheus_client.parser import text_string_to_metric_families

from rollstitch.capture.middleware import CaptureMiddleware
from rollstitch.capture.proxy import create_proxy
from rollstitch.capture.settings import ProxySettings
from tests.capture.fake_vllm import KEY

CHAT = {"model": "m", "messages": [{"role": "user", "content": "What is 2 + 3?"}]}
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


def listen():
    return socket.create_server(("127.0.0.1", 0), backlog=2048)


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def serving(app, listener=None):
    """Serves on the test's own event loop, so that the test can hold the app at any point."""
    listener = listener.dup() if listener else listen()
    url = url_of(listener)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", timeout_graceful_shutdown=5))
    server.capture_signals = nullcontext
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield url
    finally:
        while not (server.started or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        server.should_exit = True
        await task


def with_middleware(engine, service, /, **settings):
    return serving(CaptureMiddleware(engine, url=service.url, **settings))


def proxy_of(service, *upstreams, **settings):
    return serving(create_proxy(ProxySettings(upstream=upstreams, url=service.url, **settings)))


class ProxyProcess:
    def __init__(self, service, *flags, env=None):
        command = [sys.executable, "-m", "rollstitch", "proxy", "--port", "0", "--url", service.url, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}))
        with self.process.stdout as output:
            line = output.readline()
        assert "listening on" in line, f"the proxy exited with {self.process.wait()}"
        self.url = line.split()[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


async def until(holds):
    async with asyncio.timeout(60):
        while not await holds():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def metric(url, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families((await post(f"{url}/metrics", method="GET")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"rollstitch_{name}"]
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())


def agent_at(base_url, **options):
    return AsyncOpenAI(**{"base_url": base_url, "api_key": KEY, "max_retries": 0, "timeout": 60} | options)


async def complete(agent, stream, **request):
    """The whole reply, as the SDK adds it up."""
    if not stream:
        return await agent.chat.completions.create(**CHAT | request)
    async with agent.chat.completions.stream(**CHAT | request) as events:
        await events.until_done()
        return events.current_completion_snapshot


async def post(url, body=None, headers=None, method="POST", **options):
    async with httpx.AsyncClient(timeout=60, verify=False) as http:
        return await http.request(method, url, json=body, headers=AUTHORIZED | (headers or {}), **options)


async def captured(client, front, request, route="/v1/chat/completions", rollout_id="r"):
    """The capture of one call."""
    response = await post(client.base_url(front, rollout_id).removesuffix("/v1") + route, request)
    assert response.status_code == 200, response.text
    records = (await client.captures(rollout_id)).records
    (capture,) = (
        r for r in records if r.model_call_id == response.headers["x-model-call-id"] and not hasattr(r, "kind")
    )
    return capture


def parsed(response):
    assert response.status_code == 200, response.text
    if "json" in response.headers["content-type"]:
        return response.json()
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def dispositions(trajectory):
    return sorted(call.disposition for call in trajectory.calls)
