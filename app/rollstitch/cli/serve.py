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
    from rollstitch.server.settings import Settings

    # The proxy's settings load its libraries, which the service alone should not wait for.
    flags = {word.split("=")[0][2:].replace("-", "_") for word in context.args if word.startswith("--")}
    own = {spelling for name in Settings.model_fields for spelling in (name, f"no_{name}")}
    if os.environ.get("ROLLSTITCH_UPSTREAM") or flags - own:
        from rollstitch.server.proxy import SettingsWithProxy, serve_with_proxy

        run_with_settings(context, SettingsWithProxy, serve_with_proxy)
    else:
        run_with_settings(context, Settings, _serve)


def _serve(settings: Settings) -> None:
    from rollstitch.server import run

    run.serve(settings)
