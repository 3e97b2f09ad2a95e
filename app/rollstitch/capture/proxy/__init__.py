"""The middleware around a forwarder, for engines that cannot load it."""

from rollstitch.capture.proxy.app import create_proxy
from rollstitch.capture.proxy.fleet import upstream_of

__all__ = ["create_proxy", "upstream_of"]
