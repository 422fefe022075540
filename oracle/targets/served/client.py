"""A concurrent JSON client over HTTP. The timeout covers a whole attempt, and an interrupt cancels every request."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import httpx

from oracle.targets.deadline import OUT_OF_TIME, OutOfTime, deadline
from oracle.targets.event_loop import start
from oracle.targets.http import TooLarge, new_client, read_whole
from oracle.types.errors import InputError, RunError, short
from oracle.types.settings import ModelSettings

T = TypeVar("T")
Requests = Sequence[tuple[Any, Callable[[Any], T]]]
"""Each request's body, and the function that parses its answer."""

RETRY_PAUSES: tuple[float, ...] = (1, 4, 15)

_REJECTED = (400, 413, 422)
_TRANSIENT = (408, 429)
_BYTES_AN_ANSWER, _BYTES_AN_ENTRY = 4 << 20, 256


class NotServed(RunError):
    """The server does not have this path, or does not allow it."""


class Address(NamedTuple):
    url: str
    key: str | None = None


def api_key(settings: ModelSettings) -> str | None:
    if settings.api_key_env is None:
        return None
    key = os.environ.get(settings.api_key_env, "").strip()
    if not key:
        raise InputError(f"api_key_env: the variable {settings.api_key_env} is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"api_key_env: the variable {settings.api_key_env} holds characters that are not valid in a key"
        )
    return key


def address_of(settings: ModelSettings) -> Address:
    url = str(settings.api_base).rstrip("/").removesuffix("/v1")
    try:
        port = httpx.URL(url).port
    except httpx.InvalidURL as error:
        raise InputError(f"api_base {settings.api_base}: {error}") from error
    if not 0 <= (port or 0) < 1 << 16:
        raise InputError(f"api_base {settings.api_base}: there is no port {port}")
    return Address(url, api_key(settings))


class Client:
    """Raises ValueError if a request is rejected, and RunError if the server fails or does not answer like a `kind`."""

    def __init__(self, name: str, kind: str, address: Address, timeout: float, concurrency: int) -> None:
        self.name, self.concurrency = name, concurrency
        self._kind, self._address, self._timeout = kind, address, timeout
        headers = {"Authorization": f"Bearer {address.key}"} if address.key else None
        self._http = new_client(httpx.URL(address.url), headers=headers)
        self.close = weakref.finalize(self, lambda http: start(http.aclose()), self._http)
        self.close.atexit = False

    def ask(self, path: str, body: Any, read: Callable[[Any], T], patient: bool = True, entries: int = 0) -> T:
        """Sends a POST, or a GET if there is no body. `read` parses the JSON answer, and may raise on a bad one."""
        return self.ask_all(path, [(body, read)], patient, entries)[0]

    def ask_all(self, path: str, requests: Requests[T], patient: bool = True, entries: int = 0) -> list[T]:
        """`entries` is the most tokens that one answer can list. An answer far too long for that is rejected."""
        if not requests:
            return []
        # A partial batch is useless, so the time budget limits each request. A server that keeps answering loses none.
        longest = budget.seconds if (budget := deadline.get()) else None
        pauses, most_bytes = RETRY_PAUSES if patient else (), _BYTES_AN_ANSWER + _BYTES_AN_ENTRY * entries
        if not self.close.alive:
            raise RunError(f"the connection to {self.name} has been closed")
        future = start(
            self._gather(partial(self._send, self._address.url + path, pauses, most_bytes), requests, longest)
        )
        try:
            return future.result()
        finally:
            future.cancel()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Turns a failure while connecting into an InputError, since it means that a setting is wrong."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, RunError | ValueError):
                raise InputError(str(error)) from error
            raise

    async def _gather(
        self, send: Callable[[Any], Awaitable[httpx.Response]], requests: Requests[T], longest: float | None
    ) -> list[T]:
        turns = asyncio.Semaphore(self.concurrency)

        async def answer(body: Any, read: Callable[[Any], T]) -> T:
            try:
                async with turns, asyncio.timeout(longest):
                    response = await send(body)
            except TimeoutError:
                raise OutOfTime(OUT_OF_TIME) from None
            try:
                return read(response.json())
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise RunError(f"{self.name} does not answer as {self._kind} does: {self._quote(error)}") from error

        tasks = [asyncio.create_task(answer(*request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _send(self, url: str, pauses: Sequence[float], most_bytes: int, body: Any) -> httpx.Response:
        request = self._http.build_request("GET" if body is None else "POST", url, json=body)
        for pause in (0, *pauses):
            await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(self._timeout):
                    response = await read_whole(await self._http.send(request, stream=True), most_bytes)
            except TooLarge as error:
                raise ValueError(f"{self.name} was cut off, as {error}") from None
            except TimeoutError:
                problem = f"did not finish an answer within the timeout of {self._timeout:g} s"
                continue
            except httpx.RequestError as error:
                problem = f"did not answer: {type(error).__name__}: {self._quote(error)}"
                continue
            if response.is_success:
                return response
            place = f" for {url}" if response.status_code == httpx.codes.NOT_FOUND else ""
            problem = f"answered {response.status_code}{place}: {self._quote(_message(response))}"
            if response.status_code in _REJECTED:
                raise ValueError(f"{self.name} {problem}")
            if not response.is_server_error and response.status_code not in _TRANSIENT:
                raise NotServed(f"{self.name} {problem}")
        raise RunError(f"{self.name} {problem}")

    def _quote(self, said: object) -> str:
        """Shortens a server's text for an error message, and masks the key, which some gateways echo back."""
        text, key = str(said), self._address.key
        return short(text.replace(key, "[key]") if key else text)


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return response.text
