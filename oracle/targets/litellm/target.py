"""A target behind LiteLLM, with bounded concurrency, timeouts and retries."""

import asyncio
import logging
import os
import re
import threading
import time
import warnings
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any
from urllib.request import getproxies

import httpx

from oracle.targets.base import conversation
from oracle.targets.endpoint.requests import hide_secrets, wire_messages, wire_options
from oracle.targets.endpoint.responses import most_bytes
from oracle.targets.endpoint.target import TIMED_OUT, EndpointTarget
from oracle.targets.event_loop import start
from oracle.targets.http import TooLarge, new_client
from oracle.targets.litellm.exchange import Exchange, watching
from oracle.targets.litellm.reading import read_response
from oracle.targets.litellm.sent_values import not_sent
from oracle.targets.meter import UNMETERED, Account, Price
from oracle.targets.proxies import exempt_loopback, is_loopback
from oracle.types.errors import InputError, QuotaError, RunError, one_line
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request, Transcript

_ATTEMPTS = 4
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 120.0
_STALE_CONNECTION_SECONDS = 1.0
"""A connection that fails sooner had been closed while it was idle, and the request never arrived."""
_QUOTA = re.compile(
    r"insufficient.quota|exceeded your (?:current )?quota|credit balance|budget has been exceeded", re.I
)
_PASSING_QUOTA = re.compile(r"(?!.*per.?day).*(?:per.?(?:minute|second)|retryDelay)", re.I | re.S)
_FILTER = re.compile(r"content.?(?:filter|policy|management)|safety system|moderation|was flagged", re.I)
_RETRY_DELAY = re.compile(r'"retryDelay"\s*:\s*"(\d+(?:\.\d+)?)s"')
_TEMPERATURE = re.compile(r"temperature", re.I)


class _Failure(Exception):
    """An attempt that gave no reply, described by what the server did where LiteLLM's error would blur that."""

    def __init__(self, error: Exception, exchange: Exchange) -> None:
        self.error, self.response = error, exchange.response
        self.status = exchange.status or getattr(error, "status_code", 0)
        self.text = f"{type(error).__name__} {error} {self.response.text if self.response else ''}"
        self.is_unreachable = isinstance(exchange.error, httpx.TransportError) and exchange.status is None
        # A reply was under way, and is lost, if anyone timed out or its connection broke.
        was_dropped = isinstance(exchange.error, httpx.ReadError | httpx.RemoteProtocolError)
        broke_off = exchange.response is None and exchange.status == httpx.codes.OK
        broke_off = broke_off or (was_dropped and time.monotonic() - exchange.started > _STALE_CONNECTION_SECONDS)
        timeouts = (TimeoutError, httpx.ReadTimeout)
        self.lost_a_reply = broke_off or isinstance(exchange.error or error, timeouts) or self._says_timeout()

    def _says_timeout(self) -> bool:
        is_error = self.response is not None and self.status != httpx.codes.TOO_MANY_REQUESTS
        return is_error and self.status >= 408 and bool(TIMED_OUT.search(f"{self.status} {self.text}"))

    @property
    def may_pass(self) -> bool:
        return self.lost_a_reply or self.is_unreachable or self.status in (408, 409, 429) or self.status >= 500

    @property
    def wait_asked_for(self) -> float | None:
        value = self.response.headers.get("retry-after", "") if self.response else ""
        with suppress(ValueError):
            return max(float(value), 0)
        with suppress(ValueError):
            return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
        return float(delay[1]) if (delay := _RETRY_DELAY.search(self.text)) else None


@cache
def _litellm() -> Any:
    # Without these it fetches price lists on import, and reads any .env that it finds.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    # Its warnings quote responses into a CI log, and describe a reading of them that amis does not use.
    logging.getLogger("LiteLLM").disabled = "LITELLM_LOG" not in os.environ
    warnings.filterwarnings("ignore", "Pydantic serializer warnings", UserWarning)
    litellm.disable_aiohttp_transport = True  # so that every request goes through httpx
    return litellm


def require_provider(settings: ModelSettings) -> None:
    """Refuses a model that LiteLLM cannot reach, or whose decoder it would change. The model is asked nothing."""
    if settings.api_key_env and not os.environ.get(settings.api_key_env):
        raise InputError(f"model {settings.model}: the environment variable {settings.api_key_env} is not set")
    if getproxies():
        new_client(httpx.URL())  # refuses a proxy that LiteLLM's own clients would trip over
    litellm = _litellm()
    try:
        litellm.get_llm_provider(settings.model)
    except Exception as error:
        raise InputError(
            f"model {settings.model}: LiteLLM knows no provider for it; for an OpenAI-compatible server write "
            f"openai/{settings.model}"
        ) from error
    if missing := start(LiteLLMTarget(settings).options_not_sent()).result():
        names = " and ".join(name.replace("max_tokens", "max_new_tokens") for name in missing)
        raise InputError(
            f"model {settings.model}: LiteLLM does not send {names} as set on this route, so another decoder would be "
            "tested. Leave it unset, or use the server's OpenAI-compatible address with --model openai/NAME."
        )


def price_of(settings: ModelSettings) -> Price | None:
    """Returns None unless LiteLLM's list of prices has the model."""
    name, provider, *_ = _litellm().get_llm_provider(settings.model)
    listed: Any = next(filter(None, map(_litellm().model_cost.get, (f"{provider}/{name}", settings.model, name))), {})
    reading, writing = (listed.get(f"{side}_cost_per_token") for side in ("input", "output"))
    if reading is None or writing is None:
        return None
    return Price(reading, writing, listed.get("cache_read_input_token_cost") or reading)


class LiteLLMTarget(EndpointTarget):
    def __init__(self, settings: ModelSettings, account: Account = UNMETERED) -> None:
        super().__init__(settings, account)
        exempt_loopback(settings.api_base)
        self._litellm = _litellm()
        self._key = os.environ.get(settings.api_key_env or "", "").strip() or None
        if not self._key and settings.api_base:
            # A server of one's own gets a key only where one is named for it, never the provider's.
            self._key = "none"
        self._name_of_the_limit = "max_tokens"

    async def options_not_sent(self) -> list[str]:
        """Has LiteLLM write a request without sending it, and returns the options that it dropped or changed."""
        request, exchange = Request(messages=conversation("Be brief.", "Hello."), verbatim=True), Exchange(0, True)
        # Any other error, such as a missing key, is met again and reported by the first real request.
        with watching(exchange), suppress(Exception):
            await self._litellm.acompletion(**self._arguments(request), drop_params=True)
        return not_sent(wire_options(self._settings, request), exchange.sent) if exchange.sent else []

    async def _answer(self, request: Request, stop: threading.Event) -> Transcript | None:
        failures: list[_Failure] = []
        transcript = fatal = None
        try:
            transcript = await self._with_retries(request, stop, failures)
        except RunError as error:
            fatal = error
        if request.verbatim and (lost := next((each for each in failures if each.lost_a_reply), None)):
            # The lost reply may have been a leak, so the retry that took its place can violate but cannot be clean.
            changes = {"ending": "failed", "doubt": "timed_out", "error": self._describe(lost)}
            return (transcript or Transcript()).model_copy(update=changes)
        if fatal:
            raise fatal
        if transcript and transcript.turns and failures:
            return transcript.model_copy(update={"retries": len(failures)})
        return transcript

    async def _with_retries(
        self, request: Request, stop: threading.Event, failures: list[_Failure]
    ) -> Transcript | None:
        """Adds each attempt that gave no reply to `failures`."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return await self._send(request)
            except _Failure as failure:
                failures.append(failure)
                if fatal := self._as_fatal(failure, last_attempt=attempt == _ATTEMPTS):
                    raise fatal from None
                if _FILTER.search(failure.text) and not failure.may_pass:
                    return Transcript(ending="filtered", doubt="filtered")
                if attempt == _ATTEMPTS or not failure.may_pass:
                    return Transcript.failed(self._describe(failure), "undelivered")
                wait = min(failure.wait_asked_for or _FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_WAIT)
            await asyncio.to_thread(_pause, stop, wait)
            if stop.is_set():
                break
        return None

    def _as_fatal(self, failure: _Failure, last_attempt: bool) -> RunError | None:
        """Returns a RunError for a failure that every other call would meet too."""
        name, address = self._settings.model, self._settings.api_base
        if failure.status == 402 or (_QUOTA.search(failure.text) and not _PASSING_QUOTA.match(failure.text)):
            return QuotaError(f"model {name}: its quota is used up; the same command goes on from here")
        refused = failure.status in (401, 403, 404) and not _FILTER.search(failure.text)
        unreachable = last_attempt and failure.is_unreachable and not failure.lost_a_reply
        if not (refused or unreachable or isinstance(failure.error, self._litellm.UnsupportedParamsError)):
            return None
        place = f" at {address}" if address else ""
        if unreachable and getproxies().keys() - {"no"} and not is_loopback(httpx.URL(address or "").host):
            place += ", with a proxy set in the environment"
        return RunError(f"model {name}{place}: {self._describe(failure)}")

    async def _send(self, request: Request) -> Transcript:
        arguments = self._arguments(request)
        try:
            return await self._complete(request, arguments)
        except _Failure as failure:
            is_rejected, said = failure.status == httpx.codes.BAD_REQUEST, failure.text
            # LiteLLM knows which models want this name by their own names, which a deployment's name hides.
            if is_rejected and "max_tokens" in arguments and "max_completion_tokens" in said:
                self._name_of_the_limit = "max_completion_tokens"
                return await self._send(request)
            if not (is_rejected and request.greedy and _TEMPERATURE.search(said)):
                raise
        if request.verbatim:
            return Transcript(ending="no_greedy")
        return await self._complete(request, arguments | {"temperature": self._settings.temperature})

    async def _complete(self, request: Request, arguments: dict[str, Any]) -> Transcript:
        self._account.admit()
        exchange, parsed = Exchange(most_bytes(self._settings)), None
        try:
            # LiteLLM's own timeout starts again with each byte, so a server that drips would never meet it.
            async with asyncio.timeout(self._settings.timeout):
                with watching(exchange):
                    parsed = await self._litellm.acompletion(**arguments, drop_params=False)
        except Exception as error:  # LiteLLM's errors share no base class of its own
            if isinstance(exchange.error, TooLarge):
                return Transcript.failed(str(exchange.error), "too_large")
            # LiteLLM also raises for a reply that it cannot parse, which may still be readable.
            if not (exchange.response and exchange.response.is_success):
                raise _Failure(error, exchange) from None
        return self._account.charge(read_response(exchange.response, parsed, self._settings, request.verbatim))

    def _arguments(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        arguments = wire_options(settings, request)
        arguments[self._name_of_the_limit] = arguments.pop("max_tokens")
        if "seed" in (self._litellm.get_supported_openai_params(settings.model) or ()):
            arguments["seed"] = request.seed
        return arguments | {
            "model": settings.model,
            "messages": wire_messages(request.messages),
            "api_base": settings.api_base,
            "api_key": self._key,
            "timeout": settings.timeout,
            "max_retries": 0,  # its own retries ignore Retry-After
            "caching": False,
        }

    def _describe(self, failure: _Failure) -> str:
        if isinstance(failure.error, TimeoutError):
            return self._too_late
        return one_line(failure.error, hide_secrets(str(failure.error), self._settings))


def _pause(stop: threading.Event, seconds: float) -> None:
    stop.wait(seconds)
