"""Shows amis the HTTP request that LiteLLM really sends, and the response before LiteLLM has rewritten it.

LiteLLM takes a different kind of client on each route, and makes its own on some. So this wraps the one method of
httpx that all of them call. Outside `watching`, the wrapper passes every request through untouched.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from oracle.targets.http import read_whole


@dataclass
class Exchange:
    most_bytes: int
    dry_run: bool = False
    """The request is recorded and not sent."""
    sent: Any = None
    """The JSON body of the request."""
    status: int | None = None
    response: httpx.Response | None = None
    """The response, if it arrived whole."""
    error: Exception | None = None
    started: float = 0.0


_current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


@contextmanager
def watching(exchange: Exchange) -> Iterator[None]:
    _wrap_httpx()
    token = _current.set(exchange)
    try:
        yield
    finally:
        _current.reset(token)


@cache
def _wrap_httpx() -> None:
    plain_send = httpx.AsyncClient.send

    async def send(client: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
        # A request for a credential is a form, and one to a model is JSON.
        if (exchange := _current.get()) is None or not (await request.aread()).startswith(b"{"):
            return await plain_send(client, request, **options)
        if exchange.dry_run:
            exchange.sent = json.loads(request.content)
            raise httpx.RequestError("this was a dry run")
        request.headers["Cache-Control"] = "no-cache, no-store"
        options["stream"] = True
        exchange.started = time.monotonic()
        try:
            begun = await plain_send(client, request, **options)
            exchange.status = begun.status_code
            exchange.response = await read_whole(begun, exchange.most_bytes)
        except Exception as error:
            exchange.error = error
            raise
        return exchange.response

    httpx.AsyncClient.send = send  # type: ignore[method-assign, assignment]
