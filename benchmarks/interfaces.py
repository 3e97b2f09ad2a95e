"""Every interface on shapes that nothing was tuned to. There are no targets here: it is for finding the worst gap.

Each cell is the median time to push one rollout and to seal it. Pushes go in bulk, with full prompts.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.checks import check
from benchmarks.process import serving
from benchmarks.redis_servers import one_server
from benchmarks.report import table_line
from benchmarks.shapes import SHAPES, Shape
from benchmarks.sides import interfaces
from benchmarks.timing import fresh_ids
from benchmarks.workloads import Rollout

# Interfaces that spell every prompt out as text or lists are left out of shapes whose prompts sum to more.
MOST_SPELLED_TOKENS = 8_000_000


def cell(side: interfaces.Side, shape: Shape, rollout: Rollout, repeats: int) -> str:
    if side.spells_prompts and sum(len(call.prompt) for call in rollout.calls) > MOST_SPELLED_TOKENS:
        return ""
    rounds = []
    for rollout_id in fresh_ids(repeats + 1):
        records = side.prepare([call.record(rollout_id) for call in rollout.calls[:: -1 if shape.reversed else 1]])
        pushing, _ = timed(side.push, records)
        sealing, samples = timed(side.seal, rollout_id, shape.mode)
        check(side.name, [rollout], [samples])
        rounds.append((pushing, sealing))
    push, seal = (statistics.median(times) * 1e3 for times in zip(*rounds[1:], strict=True))
    return f"{push:,.{int(push < 10)}f} / {seal:,.{int(seal < 10)}f}" if side.stores else f"{push + seal:,.1f}"


def timed(job: Callable[..., object], *arguments: object) -> tuple[float, object]:
    started = time.perf_counter()
    result = job(*arguments)
    return time.perf_counter() - started, result


def sides(stack: ExitStack, folder: Path) -> Iterator[interfaces.Side]:
    url = stack.enter_context(serving(folder / "store")).url
    on_redis = stack.enter_context(serving(stack.enter_context(one_server(folder)).url)).url
    runner = stack.enter_context(asyncio.Runner())
    yield interfaces.Offline()
    yield interfaces.Asynchronous(stack, runner, url)
    yield interfaces.Blocking("`Client`", stack, url)
    yield interfaces.Blocking("`Client`, Redis", stack, on_redis)
    yield interfaces.Blocking("`Client`, lists", stack, url, as_lists=True)
    for media_type in interfaces.MEDIA_TYPES:
        yield interfaces.Http(stack, url, media_type)
    yield interfaces.CommandLine(url, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3, help="rounds after the warm-up (default: 3)")
    parser.add_argument("--seed", type=int, default=71)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=Path.cwd()) as folder, ExitStack() as stack:
        chosen = list(sides(stack, Path(folder)))
        print(table_line(["Push / seal, ms", *(side.name for side in chosen)]))
        print(table_line(["---"] * (len(chosen) + 1)))
        for shape in map(SHAPES.get, flags.shapes):
            rollout = shape.make(flags.seed)
            print(
                table_line([shape.title, *(cell(side, shape, rollout, flags.repeats) for side in chosen)]), flush=True
            )


if __name__ == "__main__":
    main()
