"""`rollstitch serve`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import typer

from rollstitch.cli.settings import run_with_settings

if TYPE_CHECKING:
    from rollstitch.server.settings import Settings


def serve(context: typer.Context) -> None:
    """Run the service, and with `--upstream` the proxy too."""
    # The proxy's settings load its libraries, which the service alone should not wait for.
    if os.environ.get("ROLLSTITCH_UPSTREAM") or {"--upstream", "--help"} & {
        word.split("=")[0] for word in context.args
    }:
        from rollstitch.server.proxy import SettingsWithProxy, serve_with_proxy

        run_with_settings(context, SettingsWithProxy, serve_with_proxy)
    else:
        from rollstitch.server.settings import Settings

        run_with_settings(context, Settings, _serve)


def _serve(settings: Settings) -> None:
    from rollstitch.server import run

    run.serve(settings)
