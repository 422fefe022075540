"""Keeps requests for this machine away from the environment's proxy, in every library that honours `no_proxy`."""

import ipaddress
import os
from urllib.parse import urlsplit
from urllib.request import getproxies


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def exempt_loopback(url: str | None = None) -> None:
    """Adds this machine's usual names to `no_proxy`, and the URL's host if that is another of its names."""
    proxies = getproxies()
    exempt = proxies.pop("no", "").split(",")
    if not proxies or exempt == ["*"]:
        return
    exempt += filter(is_loopback, ["localhost", "127.0.0.1", "::1", urlsplit(url or "").hostname or ""])
    proxies["no"] = ",".join(dict.fromkeys(filter(None, exempt)))
    # On macOS and Windows the proxies can come from the system's settings, which any such variable would hide.
    os.environ.update({f"{scheme}_proxy": value for scheme, value in proxies.items()})
