"""`rollstitch serve`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import typer

from rollstitch.cli.settings import run_with_settings

if TYPE_CHECKING:
    from rollstitch.server.settings import Settings


def serve(context: typer.Context) -> None:
    """Run the service."""
    from rollstitch.server.settings import Settings

    run_with_settings(context, Settings, _serve)


def _serve(settings: Settings) -> None:
    from rollstitch.server import run

    run.serve(settings)
