"""What has no peer: start-up, `format=response` on `long`, the operator's page, and lists over a million rollouts."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from benchmarks.browser import headless_chromium
from benchmarks.checks import require
from benchmarks.process import serving
from benchmarks.report import milliseconds, table_line
from benchmarks.workloads import LONG, generate
from rollstitch import Client
from rollstitch.ledger.head import Head
from rollstitch.service.rollout import filing_of
from rollstitch.store.protocol import Change, Key, Seen
from rollstitch.store.sqlite.store import SqliteStore
from rollstitch.wire import encoding

REPEATS = 5
LISTED = 1_000_000
Jobs = Iterator[tuple[str, Callable[[], object]]]


def start_up(folder: Path) -> Jobs:
    def python(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def serve() -> None:
        with serving(folder / "store") as server:
            httpx.get(f"{server.url}/readyz").raise_for_status()

    yield (
        "Python importing numpy, pydantic and httpx",
        python("-c", "import numpy, httpx; from pydantic import BaseModel"),
    )
    yield "`from rollstitch import Client`", python("-c", "from rollstitch import Client")
    yield "`rollstitch --help`", python("-m", "rollstitch", "--help")
    yield "`rollstitch serve`: start, answer, stop", serve


def long_rollout(folder: Path) -> Jobs:
    (rollout,) = generate(LONG, seed=71)
    prompts = sum(len(call.prompt) for call in rollout.calls)
    with serving(folder / "store") as server, Client(server.url) as client, headless_chromium() as browser:
        client.push_many(call.record("r") for call in rollout.calls)
        client.seal("r")

        def download(media_type: str) -> None:
            with httpx.stream("GET", f"{server.url}/v1/rollouts/r/trajectory", headers={"accept": media_type}) as reply:
                require(sum(map(len, reply.iter_raw())) > 4 * prompts, "the response is short")

        def build() -> None:
            output = client.trajectory("r").response["output"]
            require(sum(len(item["prompt_token_ids"]) for item in output) == prompts, "the response is short")

        def open_page() -> None:
            page.goto("about:blank")
            page.goto(f"{server.url}/ui#run=default&rollout=r")
            page.wait_for_function("() => document.querySelectorAll('.turn pre').length == 4")
            require(page.locator(".call").count() == LONG.turns, "the tree is short")

        page = browser.new_page()
        yield f"`long` as a response ({prompts / 1e6:.0f}M ids), through the client", build
        yield "The same over HTTP, in msgpack", lambda: download(encoding.MSGPACK)
        yield "The same over HTTP, in JSON", lambda: download(encoding.JSON)
        yield "`long` on the operator's page, with its tree and text", open_page


def listing(folder: Path) -> Jobs:
    """The rollouts are written straight to the store, without calls: a list reads only their heads."""
    store = SqliteStore(folder / "store")
    for start in range(1, LISTED + 1, 10_000):
        heads = (
            Head(0, n, facts={"task_id": f"t{n % 5000}", "group_id": f"g{n // 8}"})
            for n in range(start, start + 10_000)
        )
        store.commit(
            [
                Change(Key("default", f"r{h.opened}"), Seen(), h.opened, [], filing_of(h), None, h.standing())
                for h in heads
            ]
        )
    store.close()
    with serving(folder / "store") as server, Client(server.url) as client:

        def page(count: int, **query: object) -> Callable[[], None]:
            return lambda: require(len(client.rollouts(**query).rollouts) == count, f"a wrong page for {query}")

        yield "A million rollouts: the newest 100", page(100, order="newest")
        yield "The same: 100 from the middle", page(100, after=f"{LISTED // 2}-r")
        yield "The same: 100 of one task", page(100, task_id="t77")
        yield "The same: one group, which reads every head", page(8, group_id="g99999")
        yield "The same: the list of runs", lambda: require(client.runs().runs[0].rollouts == LISTED, "a wrong count")


PARTS = {"start-up": start_up, "long": long_rollout, "list": listing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parts = parser.parse_args().parts
    print(table_line(["Measure", "Median"]), table_line(["---"] * 2), sep="\n")
    for part in parts:
        with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=Path.cwd()) as folder:
            for name, job in PARTS[part](Path(folder)):
                times = []
                for _ in range(REPEATS + 1):
                    started = time.perf_counter()
                    job()
                    times.append(time.perf_counter() - started)
                print(table_line([name, milliseconds(statistics.median(times[1:]))]), flush=True)


if __name__ == "__main__":
    main()
