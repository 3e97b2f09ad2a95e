"""`rollstitch evidence`: the functions behind `/v1/evidence`, run here on files. Only `extract` needs a server."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollstitch.cli.connection import DEFAULT_RUN, DEFAULT_URL, Run, Url, connected, explained
from rollstitch.cli.terminal import counted, fail, printable

if TYPE_CHECKING:
    from rollstitch.evidence import Evidence

evidence = typer.Typer(help="Say what a finished run generated, trained on and lost.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(metavar="FILE", help="An evidence document; `-` for stdin.")]
Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Evidence documents.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write; `-` for stdout.")]
Horizon = Annotated[int, typer.Option(help="How many steps the risk set covers.")]
Rows = Annotated[Path | None, typer.Option(metavar="FILE", help="JSON Lines, a row on each.")]
STANDARD = Path("-")


@evidence.command()
def extract(
    cohort_label: Annotated[str, typer.Option(help="Names this selection.")],
    stage: Annotated[str, typer.Option(help="The stage of training that it belongs to.")],
    output: Output = STANDARD,
    store_label: Annotated[str | None, typer.Option(help="Stands in for the store's random id.")] = None,
    task_id: Annotated[str | None, typer.Option(help="Only this task.")] = None,
    group_id: Annotated[str | None, typer.Option(help="Only this group.")] = None,
    since: Annotated[float | None, typer.Option(help="Only rollouts opened since, in epoch seconds.")] = None,
    until: Annotated[float | None, typer.Option(help="Only rollouts opened until then.")] = None,
    gain_key: Annotated[str | None, typer.Option(help="Take gains from this key of the calls' metadata.")] = None,
    leave_out_unsealed: Annotated[
        bool, typer.Option("--leave-out-unsealed", help="List unsealed rollouts instead of refusing them.")
    ] = False,
    min_rollouts: Annotated[int | None, typer.Option(help="Refuse a selection with fewer.")] = None,
    max_masked_share: Annotated[float | None, typer.Option(help="Refuse one with a larger share, 0 to 1.")] = None,
    url: Url = DEFAULT_URL,
    run: Run = DEFAULT_RUN,
) -> None:
    """Write the evidence of a run, or of a filter within it."""
    with connected(url, run) as client:
        document = client.extract_evidence(
            cohort_label,
            stage,
            store_label=store_label,
            task_id=task_id,
            group_id=group_id,
            since=since,
            until=until,
            gain_key=gain_key,
            leave_out_unsealed=leave_out_unsealed,
            min_rollouts=min_rollouts,
            max_masked_share=max_masked_share,
        )
        _save(document, output, [])


@evidence.command()
def verify(files: Files) -> None:
    """Check each document's bytes, SHA-256, schema and references."""
    with explained():
        for path in files:
            typer.echo(f"{printable(path)}: verified; {_summary(_load(path))}")


@evidence.command()
def combine(files: Files, output: Output = STANDARD) -> None:
    """Write one document from several, whatever their order."""
    from rollstitch.evidence import combine

    with explained():
        _save(combine(map(_load, files)), output, files)


@evidence.command()
def enrich(
    file: File,
    analysis_provenance: Annotated[
        list[str], typer.Option(metavar="KEY=VALUE", help="Where the rows come from. Repeatable.")
    ],
    output: Output = STANDARD,
    root_rows: Rows = None,
    model_states: Rows = None,
    dispositions: Rows = None,
    timings: Rows = None,
    nominations: Rows = None,
) -> None:
    """Write the document with outside rows attached. A row that does not join is an error."""
    from rollstitch.evidence.enrichment import JOINS, enrich_placed

    given = zip(JOINS, (root_rows, model_states, dispositions, timings, nominations), strict=True)
    paths = {kind: path for kind, path in given if path}
    provenance: dict[str, str] = {}
    for flag in analysis_provenance:
        key, _, value = flag.partition("=")
        if not (key and value) or key in provenance:
            fail(f"--analysis-provenance is {flag!r}; give each key once, like --analysis-provenance commit=4f2a9c1")
        provenance[key] = value
    with explained(), ExitStack() as cleanup:
        placed = {kind: _rows(path, cleanup) for kind, path in paths.items()}
        _save(enrich_placed(_load(file), provenance, placed), output, [file, *paths.values()])


@evidence.command()
def tables(file: File, horizon: Horizon, output: Output = STANDARD) -> None:
    """Write family by scene, all steps by scene and the risk set, as JSON Lines that each name their table."""
    from rollstitch.cli.output import whole_output
    from rollstitch.evidence import tables
    from rollstitch.wire import encoding

    with explained(), whole_output(output, [file]) as stream:
        for name, table in tables(_load(file), horizon).items():
            stream.writelines(encoding.dumps({"table": name} | row, encoding.NDJSON) for row in table.rows())


@evidence.command()
def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="`parquet` or `csv`.")] = "parquet",
    horizon: Annotated[int | None, typer.Option(help="Also write the computed tables, to this many steps.")] = None,
) -> None:
    """Write a file for each table."""
    from rollstitch.evidence import export

    with explained():
        written = export(_load(file), output, format, horizon)
    typer.echo(f"{counted(len(written), 'table')} in {printable(output)}")


@evidence.command()
def report(file: File, horizon: Horizon, output: Output = STANDARD) -> None:
    """Write one self-contained HTML page."""
    from rollstitch.cli.output import whole_output
    from rollstitch.evidence import report

    with explained(), whole_output(output, [file]) as stream:
        stream.write(report(_load(file), horizon).encode())


def _load(path: Path) -> Evidence:
    from rollstitch.errors import Invalid
    from rollstitch.evidence import Evidence

    try:
        return Evidence.from_bytes(sys.stdin.buffer.read() if path == STANDARD else path.read_bytes())
    except Invalid as error:
        raise Invalid(error.code, f"{path}: {error.detail}") from None


def _save(document: Evidence, output: Path, inputs: list[Path]) -> None:
    from rollstitch.cli.output import whole_output

    with whole_output(output, inputs) as stream:
        stream.write(document.to_bytes())
    typer.echo(_summary(document), err=True)


def _summary(document: Evidence) -> str:
    grains = [stratum.tables for stratum in document.strata]
    rollouts = counted(sum(len(each.rollouts.masked) for each in grains), "rollout")
    masked = sum(sum(each.rollouts.masked) for each in grains)
    left_out = sum(len(each.left_out.rollout_id) for each in grains)
    gains = [gain is not None for each in grains for gain in each.candidates.gain]
    candidates = f"{counted(len(gains), 'candidate')} ({sum(gains):,} with a gain)"
    return f"{rollouts} ({masked:,} masked, {left_out:,} left out), {candidates}, SHA-256 {document.sha256}"


def _rows(path: Path, cleanup: ExitStack) -> Iterator[tuple[str, Any]]:
    from rollstitch.cli.lines import open_lines
    from rollstitch.wire.parsing import Unreadable

    for place, value, _ in open_lines(path, cleanup).values:
        if isinstance(value, Unreadable):
            fail(f"{place}: {value.detail}")
        yield place, value
