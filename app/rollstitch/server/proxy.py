"""Runs the proxy: on its own, or beside the service in processes that leave the service's event loop alone."""

import secrets
import signal
from collections.abc import Callable
from typing import Literal

from pydantic import Field, SecretStr

from rollstitch.capture.settings import CaptureSettings, Forwarding, ProxySettings
from rollstitch.server.listening import announcer, listen, url_of
from rollstitch.server.proxy_worker import ProxyServer
from rollstitch.server.proxy_workers import Workers
from rollstitch.server.settings import Settings

_LOOPBACK_FOR = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


def run_proxy(settings: ProxySettings) -> None:
    """Raises `RollstitchError` if it cannot start."""
    listener = listen(settings.host, settings.port)
    announce = announcer({"rollstitch proxy": url_of(listener)})
    if settings.proxy_workers == 1:
        ProxyServer(settings, announce).run([listener])
        return
    with Workers(settings, listener, {}) as workers:

        def stop(*_: object) -> None:
            _on_signal(lambda *_: workers.kill())
            workers.stop()

        _on_signal(stop)
        announce()
        workers.join()


def _on_signal(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


class SettingsWithProxy(Forwarding, Settings):
    """Of ``rollstitch serve --upstream``. The proxy has its own address, so that --host never exposes it."""

    continuation: Literal["off", "exact"] = Field(
        "exact", description=CaptureSettings.model_fields["continuation"].description
    )
    proxy_host: str = Field("127.0.0.1", description="The proxy's address. It asks for no token.")
    proxy_port: int = Field(8471, ge=0, le=65535, description="The proxy's port; 0 picks a free one.")


def serve_with_proxy(settings: SettingsWithProxy) -> None:
    """Raises `RollstitchError` if it cannot start."""
    from rollstitch.server.run import serve

    variables = {"no_proxy": "*"}  # the service is on this machine, whatever address it has
    if settings.has_tokens:
        variables["ROLLSTITCH_TOKEN"] = token = secrets.token_hex(24)
        given = [settings.push_token.get_secret_value()] if settings.push_token is not None else []
        settings.push_token = SecretStr(",".join([*given, token]))
    listener = listen(settings.proxy_host, settings.proxy_port, "--proxy-host or --proxy-port")

    def workers_for(url: str) -> Workers:
        for everywhere, loopback in _LOOPBACK_FOR.items():
            url = url.replace(everywhere, loopback)
        shared = settings.model_dump(include=set(Forwarding.model_fields))
        own = ProxySettings(url=url, host=settings.proxy_host, port=settings.proxy_port, **shared)
        return Workers(own, listener, variables, settings.log_level)

    serve(settings, workers_for)
