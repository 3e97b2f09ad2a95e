"""`rollstitch push`: sends files in bounded batches. A bad record is reported by its line and costs no other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollstitch.cli.connection import DEFAULT_RUN, DEFAULT_URL, Run, Url, connected
from rollstitch.cli.terminal import printable

if TYPE_CHECKING:
    from rollstitch import Client
    from rollstitch.cli.sources import Line

_BATCH_RECORDS = 500
_BATCH_BYTES = 4 * 2**20


def push(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="JSON Lines, plain or gzip; a NeMo Gym capture folder; `-` for stdin."),
    ],
    url: Url = DEFAULT_URL,
    run: Run = DEFAULT_RUN,
) -> None:
    """Send capture records to a server. Exits with 1 if any is rejected; the others are kept."""
    with connected(url, run) as client:
        totals = push_files(client, files)
    typer.echo(summary(totals))
    raise typer.Exit(1 if totals["rejected"] else 0)


def summary(totals: Counter[str]) -> str:
    return ", ".join(f"{totals[outcome]:,} {outcome}" for outcome in ("accepted", "duplicates", "rejected"))


def push_files(client: Client, files: list[Path]) -> Counter[str]:
    from rollstitch.cli.lines import progress_bar, total_size
    from rollstitch.cli.sources import open_sources

    totals: Counter[str] = Counter()
    with ExitStack() as cleanup, progress_bar() as progress:
        sources = open_sources(files, cleanup)
        task = progress.add_task("Pushing", total=total_size([source.size for source in sources]))
        for batch in _batches(line for source in sources for line in source.lines):
            report = client.push_many([line.record for line in batch])
            for rejection in report.rejected:
                line = batch[rejection.index]
                fault = line.fault or f"{rejection.described()} ({rejection.code})"
                progress.console.out(printable(f"{line.place}: {fault}"), highlight=False)
            totals.update(accepted=report.accepted, duplicates=report.duplicates, rejected=len(report.rejected))
            progress.advance(task, sum(line.size for line in batch))
    return totals


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    batch: list[Line] = []
    size = 0
    for line in lines:
        batch.append(line)
        size += line.size
        if len(batch) >= _BATCH_RECORDS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
