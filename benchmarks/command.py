"""The command line that the entry points share: it runs the chosen rows and prints each as it is measured."""

import argparse
import asyncio
import os
import platform
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.report import Row, table_head, table_line
from benchmarks.workloads import Workload


@dataclass(frozen=True, slots=True)
class Options:
    workloads: list[Workload]
    repeats: int
    seed: int
    peers: list[str]  # distribution names
    directory: Path

    def new_store(self) -> Path:
        """An empty directory, on the same disk for every side."""
        return Path(tempfile.mkdtemp(dir=self.directory))


Measure = Callable[[Options], AsyncIterator[Row]]


def main(about: str, rows: Mapping[str, Measure], workloads: Sequence[Workload], peers: Sequence[str] = ()) -> None:
    names = [workload.name for workload in workloads]
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows), help="default: all")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--repeats", type=int, default=5, help="rounds after the warm-up (default: 5)")
    parser.add_argument("--seed", type=int, default=0, help="of the tokens and the shuffled order (default: 0)")
    parser.add_argument(
        "--directory",
        type=Path,
        default=Path(),
        help="where the temporary stores go (default: here, as a sync to a memory-backed folder costs nothing)",
    )
    parser.set_defaults(peers=list(peers))
    if peers:
        parser.add_argument("--no-peers", dest="peers", action="store_const", const=[], help="measure only rollstitch")
    flags = parser.parse_args()
    if flags.repeats < 1 or flags.seed < 0:
        parser.error("--repeats must be 1 or more, and --seed 0 or more")
    if not flags.directory.is_dir():
        parser.error(f"--directory {flags.directory} is not a directory; create it first")
    try:
        versions = ", ".join(f"{name} {version(name)}" for name in ("rollstitch", *flags.peers))
    except ModuleNotFoundError as error:
        parser.error(f"{error.name} is not installed; see benchmarks/__init__.py, or pass --no-peers")

    print(f"{versions}; Python {platform.python_version()}; {os.cpu_count()} cores ({platform.machine()}).")
    print(f"Times and sizes are per rollout. Medians of {flags.repeats} after a warm-up; seed {flags.seed}.\n")
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=flags.directory.resolve()) as directory:
        chosen = [workload for workload in workloads if workload.name in flags.workloads]
        options = Options(chosen, flags.repeats, flags.seed, flags.peers, Path(directory))
        measured = asyncio.run(_print_rows([rows[name] for name in flags.rows], options))
    if not measured:
        parser.error("none of these --rows uses any of these --workloads; leave one of the flags out")
    sys.exit(1 if any(row.missed for row in measured) else 0)


async def _print_rows(measures: Sequence[Measure], options: Options) -> list[Row]:
    print(table_head(), flush=True)
    measured = []
    for measure in measures:
        async for row in measure(options):
            print(table_line(row.cells()), flush=True)
            measured.append(row)
    return measured
