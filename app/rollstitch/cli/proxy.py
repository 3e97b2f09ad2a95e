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
    import resource

    import uvicorn

    from rollstitch.capture.proxy import create_proxy
    from rollstitch.server.run import _listen
    from rollstitch.server.tuning import tune_process

    # A stream takes two sockets, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listener = _listen(settings.host, settings.port)
    config = uvicorn.Config(
        create_proxy(settings),
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,
    )
    tune_process()
    host, port = listener.getsockname()[:2]
    print(f"rollstitch proxy is listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    uvicorn.Server(config).run([listener])
