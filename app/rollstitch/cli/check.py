"""`rollstitch check`."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import typer

from rollstitch.cli.settings import run_with_settings
from rollstitch.cli.terminal import counted, printable

if TYPE_CHECKING:
    from rollstitch.capture.check import CheckSettings


def check(context: typer.Context) -> None:
    """Tell what an engine gives for exact training, and what mends each gap. Exits with 1 if there is one."""
    from rollstitch.capture.check import CheckSettings

    run_with_settings(context, CheckSettings, _check)


def _check(settings: CheckSettings) -> None:
    import asyncio

    from rollstitch.capture.check import check_engine

    logging.getLogger("rollstitch").setLevel(logging.ERROR)  # the findings say it better
    has_failed = False
    for upstream in settings.upstream:
        findings = asyncio.run(check_engine(upstream, settings))
        gaps = [finding.topic for finding in findings if finding.level == "gap"]
        typer.echo(f"{upstream}: {counted(len(gaps), 'gap') if gaps else 'ready'}")
        for finding in findings:
            typer.echo(f"  {finding.level:<5} {finding.topic:<11} {printable(finding.fact)}")
            if finding.cure:
                typer.echo(f"{'':20}-> {finding.cure}")
        has_failed |= not set(gaps) <= set(settings.allow)
    raise typer.Exit(int(has_failed))
