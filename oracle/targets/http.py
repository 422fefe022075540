"""What every HTTP request to a model shares: how it treats proxies, and a limit on the size of its response."""

from contextlib import aclosing
from typing import Any

import httpx

from oracle.targets.proxies import is_loopback
from oracle.types.errors import InputError

_DESCRIBE_THE_ENCODED_BODY = (b"content-encoding", b"content-length", b"transfer-encoding")


class TooLarge(Exception):
    """A response went on beyond its limit, and its connection was closed."""


def new_client(url: httpx.URL, **options: Any) -> httpx.AsyncClient:
    """A client for this address, with no timeout of its own. A proxy never gets what is meant for this machine."""
    # Servers tend to close a connection that has been idle for five seconds.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=3)
    # A client that is given a transport ignores the environment's proxies, and still uses its certificates.
    transport = httpx.AsyncHTTPTransport(limits=limits) if is_loopback(url.host) else None
    try:
        return httpx.AsyncClient(timeout=None, limits=limits, transport=transport, **options)
    except (ValueError, httpx.InvalidURL):
        raise InputError(
            "HTTP_PROXY, HTTPS_PROXY or ALL_PROXY names a proxy that amis cannot use; give an http, https or socks5 URL"
        ) from None


async def read_whole(response: httpx.Response, most_bytes: int) -> httpx.Response:
    """Reads a response that was sent with `stream=True`. Raises TooLarge as soon as it is longer than `most_bytes`."""
    body = bytearray()
    async with aclosing(response):
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > most_bytes:
                raise TooLarge(f"its response was longer than the limit of {most_bytes:,} bytes")
    headers = [pair for pair in response.headers.raw if pair[0].lower() not in _DESCRIBE_THE_ENCODED_BODY]
    return httpx.Response(response.status_code, headers=headers, content=bytes(body), request=response.request)
