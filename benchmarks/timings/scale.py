"""What has no peer: start-up, `format=response` on `long`, the operator's page, and lists over a million rollouts."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

import httpx

from benchmarks.harness.report import Cells, milliseconds
from benchmarks.harness.rounds import Options, timed
from benchmarks.harness.servers import headless_chromium, serving
from benchmarks.harness.workloads import LONG, one_rollout, require
from rollstitch import Client
from rollstitch.ledger.head import Head
from rollstitch.service.rollout import filing_of
from rollstitch.store.protocol import Change, Key, Seen
from rollstitch.store.sqlite.store import SqliteStore
from rollstitch.wire import encoding

Jobs = Iterator[tuple[str, Callable[[], object]]]


def scale(options: Options) -> Iterator[Cells]:
    """Start-up, responses, the page and lists."""
    yield "Measure", "Median"
    for part in (start_up, long_rollout, listing):
        for name, job in part(options):
            times = [timed(job)[0] for _ in range(options.repeats + 1)]
            yield name, milliseconds(statistics.median(times[1:]))


def start_up(options: Options) -> Jobs:
    def python(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    def serve() -> None:
        with serving(options.new_store()) as server:
            httpx.get(f"{server.url}/readyz").raise_for_status()

    yield (
        "Python importing numpy, pydantic and httpx",
        python("-c", "import numpy, httpx; from pydantic import BaseModel"),
    )
    yield "`from rollstitch import Client`", python("-c", "from rollstitch import Client")
    yield "`rollstitch --help`", python("-m", "rollstitch", "--help")
    yield "`rollstitch serve`: start, answer, stop", serve


def long_rollout(options: Options) -> Jobs:
    rollout = one_rollout(LONG, options.seed)
    prompts = sum(len(call.prompt) for call in rollout.calls)
    with serving(options.new_store()) as server, Client(server.url) as client, headless_chromium() as browser:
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


def listing(options: Options) -> Jobs:
    """The rollouts are written straight to the store, without calls: a list reads only their heads."""
    folder, listed = options.new_store(), max(options.scaled(100), 50) * 10_000
    store = SqliteStore(folder)
    for start in range(1, listed + 1, 10_000):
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
    with serving(folder) as server, Client(server.url) as client:

        def page(count: int, **query: object) -> Callable[[], None]:
            return lambda: require(len(client.rollouts(**query).rollouts) == count, f"a wrong page for {query}")

        yield f"{listed:,} rollouts: the newest 100", page(100, order="newest")
        yield "The same: 100 from the middle", page(100, after=f"{listed // 2}-r")
        yield "The same: 100 of one task", page(100, task_id="t77")
        yield "The same: one group, which reads every head", page(8, group_id=f"g{listed // 10 - 1}")
        yield "The same: the list of runs", lambda: require(client.runs().runs[0].rollouts == listed, "a wrong count")
