"""Which proxy, if any, leads to a service. HTTP and the WebSocket both go by this."""

import ipaddress
import urllib.request

from yarl import URL


def proxy_for(url: URL) -> str | None:
    """By the usual variables, except that a proxy never gets a request for this machine: it has its own loopback."""
    host = url.host or ""
    if _is_this_machine(host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (host, f"{url.host_subcomponent}:{url.port}"))):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # a server on every interface announces 0.0.0.0
