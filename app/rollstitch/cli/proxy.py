"""`rollstitch proxy`."""

import typer

from rollstitch.cli.settings import run_with_settings


def proxy(context: typer.Context) -> None:
    """Forward agents' calls to engines, and capture them."""
    from rollstitch.capture.settings import ProxySettings
    from rollstitch.server.proxy import run_proxy

    # ROLLSTITCH_WORKERS counts the service's threads, and both may share an environment.
    run_with_settings(context, ProxySettings, run_proxy, {"proxy_workers": "--workers"})
