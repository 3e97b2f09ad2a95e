"""`rollstitch proxy`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import typer

from rollstitch.cli.settings import run_with_settings

if TYPE_CHECKING:
    from rollstitch.capture.settings import ProxySettings


def proxy(context: typer.Context) -> None:
    """Forward agents' calls to engines, and capture them."""
    from rollstitch.capture.settings import ProxySettings

    run_with_settings(context, ProxySettings, _serve)


def _serve(settings: ProxySettings) -> None:
    from rollstitch.capture.proxy import create_proxy
    from rollstitch.server.listening import AnnouncingServer, listen, url_of
    from rollstitch.server.tuning import tune_process

    listener = listen(settings.host, settings.port)
    app = create_proxy(settings)
    server = AnnouncingServer("rollstitch proxy", url_of(listener), app, lifespan="on", ws="none", log_level="warning")
    tune_process()
    server.run([listener])
