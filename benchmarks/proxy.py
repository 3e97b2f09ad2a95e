"""An `agent` call through `rollstitch proxy`, beside the same call made straight to an engine that takes no time.

The engine, the proxy and the service are three processes. Each figure is the median call of five rollouts.
"""

import socket
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx
import uvicorn

from benchmarks.capture import Exchange, engine, exchange_for
from benchmarks.checks import check
from benchmarks.process import running, serving
from benchmarks.report import milliseconds, table_line
from benchmarks.timing import fresh_ids
from benchmarks.workloads import AGENT, generate
from rollstitch import Client

(ROLLOUT,) = generate(replace(AGENT, at_once=1), seed=71)
EXCHANGES = {stream: [exchange_for(call, stream) for call in ROLLOUT.calls] for stream in (False, True)}


def serve_engine() -> None:
    """It is told by the bearer token which reply to give, since the proxy passes that on."""

    async def app(scope, receive, send) -> None:
        _, stream, turn = dict(scope["headers"])[b"authorization"].split()

        async def whole_request() -> None:
            while (await receive()).get("more_body"):
                pass

        await engine(scope | {"exchange": EXCHANGES[stream == b"True"][int(turn)]}, whole_request, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


def seconds_of(http: httpx.Client, base_url: str, stream: bool, turn: int, exchange: Exchange) -> float:
    headers = {"authorization": f"Bearer {stream} {turn}", "content-type": "application/json"}
    started = time.perf_counter()
    http.post(f"{base_url}/chat/completions", content=exchange.request, headers=headers).raise_for_status()
    return time.perf_counter() - started


def main() -> None:
    print(table_line(["An `agent` call", "Straight", "Through the proxy"]), table_line(["---"] * 3), sep="\n")
    with (
        tempfile.TemporaryDirectory(prefix=".benchmark-", dir=Path.cwd()) as store,
        serving(Path(store)) as service,
        running("benchmarks.proxy", "engine") as upstream,
        running("rollstitch", "proxy", "--port", "0", "--upstream", upstream.url, "--url", service.url) as proxy,
        Client(service.url) as client,
        httpx.Client(timeout=60) as http,
    ):
        for stream, exchanges in EXCHANGES.items():
            straight, proxied = [], []
            for rollout_id in fresh_ids(6):
                for times, url in ((straight, f"{upstream.url}/v1"), (proxied, client.base_url(proxy.url, rollout_id))):
                    times += [seconds_of(http, url, stream, *each) for each in enumerate(exchanges)]
                check("the proxy", [ROLLOUT], [client.seal(rollout_id).samples])
            medians = (milliseconds(statistics.median(times[len(exchanges) :])) for times in (straight, proxied))
            print(table_line(["Streamed, 400 events" if stream else "Plain", *medians]))


if __name__ == "__main__":
    serve_engine() if sys.argv[1:] == ["engine"] else main()
