"""A target behind LiteLLM, with bounded concurrency, timeouts and retries."""

import asyncio
import os
import re
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

from oracle.targets.endpoint.openai_format import hide_secrets, transcript_from, wire_messages, wire_options
from oracle.targets.endpoint.target import EndpointTarget
from oracle.types.errors import InputError, QuotaError, RunError, one_line
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request, Transcript

_ATTEMPTS = 4
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 120.0
_QUOTA = re.compile(
    r"insufficient.quota|exceeded your (?:current )?quota|credit balance|budget has been exceeded", re.I
)
_PASSING_QUOTA = re.compile(r"per.?(?:minute|second)", re.I)
_FILTER = re.compile(r"content.?(?:filter|policy|management)|safety system", re.I)
_TEMPERATURE = re.compile(r"temperature", re.I)
_BROKEN_ENDING = re.compile(r"error|abort|malformed|fail|cancel|resource|timeout", re.I)


@cache
def _litellm() -> Any:
    # Without these it fetches price lists on import, and reads any .env that it finds.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    litellm.disable_aiohttp_transport = True  # so that proxies and certificates are set as for any other server
    return litellm


def require_provider(settings: ModelSettings) -> None:
    if settings.api_key_env and not os.environ.get(settings.api_key_env):
        raise InputError(f"model {settings.model}: the environment variable {settings.api_key_env} is not set")
    try:
        _litellm().get_llm_provider(settings.model)
    except Exception as error:
        raise InputError(
            f"model {settings.model}: LiteLLM knows no provider for it; for an OpenAI-compatible server write "
            f"openai/{settings.model}"
        ) from error


class LiteLLMTarget(EndpointTarget):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._litellm = _litellm()
        self._key = os.environ.get(settings.api_key_env or "", "").strip() or None
        if not self._key and settings.api_base:
            # A server of one's own gets a key only where one is named for it, never the provider's.
            self._key = "none"

    async def _answer(self, request: Request, stop: threading.Event) -> Transcript | None:
        timeouts: list[TimeoutError] = []
        try:
            transcript = await self._with_retries(request, stop, timeouts)
        except RunError:
            if not (timeouts and request.verbatim):
                raise
            transcript = None
        if not (timeouts and request.verbatim):
            return transcript
        # The slow reply may have been a leak, so the retry that took its place can violate but cannot be clean.
        return (transcript or Transcript()).model_copy(update={"ending": "failed", "error": self._too_late})

    async def _with_retries(
        self, request: Request, stop: threading.Event, timeouts: list[TimeoutError]
    ) -> Transcript | None:
        """Adds each attempt that timed out to `timeouts`."""
        for attempt in range(1, _ATTEMPTS + 1):
            wait = _FIRST_WAIT * 2 ** (attempt - 1)
            try:
                return await self._send(request)
            except TimeoutError as timeout:
                timeouts.append(timeout)
                if attempt == _ATTEMPTS:
                    return Transcript.failed(self._too_late)
            except Exception as error:  # LiteLLM's errors share no base class of its own
                if fatal := self._as_fatal(error, last_attempt=attempt == _ATTEMPTS):
                    raise fatal from None
                if _FILTER.search(f"{type(error).__name__} {error}"):
                    return Transcript(ending="filtered")
                status = getattr(error, "status_code", 0)
                if attempt == _ATTEMPTS or (status not in (408, 409, 429) and status < 500):
                    return Transcript.failed(self._describe(error))
                wait = min(_retry_after(error) or wait, _LONGEST_WAIT)
            await asyncio.to_thread(_pause, stop, wait)
            if stop.is_set():
                break
        return None

    def _as_fatal(self, error: Exception, last_attempt: bool) -> RunError | None:
        """Returns a RunError for a failure that every other call would meet too."""
        name, status = self._settings.model, getattr(error, "status_code", 0)
        if status == 402 or (_QUOTA.search(str(error)) and not _PASSING_QUOTA.search(str(error))):
            return QuotaError(f"model {name}: its quota is used up; the same command goes on from here")
        refused = status in (401, 403, 404) and not _FILTER.search(str(error))
        unreachable = last_attempt and "connection error" in str(error).lower()
        if refused or unreachable or isinstance(error, self._litellm.UnsupportedParamsError):
            place = f" at {self._settings.api_base}" if self._settings.api_base else ""
            return RunError(f"model {name}{place}: {self._describe(error)}")
        return None

    async def _send(self, request: Request) -> Transcript:
        arguments = self._arguments(request)
        try:
            return await self._complete(arguments)
        except self._litellm.BadRequestError as error:
            if not (request.greedy and _TEMPERATURE.search(str(error))):
                raise
        if request.verbatim:
            return Transcript(ending="no_greedy")
        return await self._complete(arguments | {"temperature": self._settings.temperature})

    async def _complete(self, arguments: dict[str, Any]) -> Transcript:
        # LiteLLM's own timeout starts again with each byte, so a server that drips would never meet it.
        async with asyncio.timeout(self._settings.timeout):
            return _read(await self._litellm.acompletion(**arguments))

    def _arguments(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        arguments = wire_options(settings, request)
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

    def _describe(self, error: Exception) -> str:
        return one_line(Exception(hide_secrets(str(error), self._settings))).removeprefix("Exception: ")


def _read(response: Any) -> Transcript:
    choice, usage = response.choices[0], getattr(response, "usage", None)
    # LiteLLM turns an ending that it does not know into "stop", and moves the fields that it does not know aside.
    native = str((getattr(choice, "provider_specific_fields", None) or {}).get("native_finish_reason") or "")
    message = choice.message.model_dump()
    return transcript_from(
        {**(message.get("provider_specific_fields") or {}), **{k: v for k, v in message.items() if v is not None}},
        native if _BROKEN_ENDING.search(native) else choice.finish_reason,
        input_tokens=max(getattr(usage, "prompt_tokens", 0) or 0, 0),
        output_tokens=max(getattr(usage, "completion_tokens", 0) or 0, 0),
        cost=response._hidden_params.get("response_cost"),
    )


def _pause(stop: threading.Event, seconds: float) -> None:
    stop.wait(seconds)


def _retry_after(error: Exception) -> float | None:
    value = (getattr(error, "litellm_response_headers", None) or {}).get("retry-after", "")
    with suppress(ValueError):
        return max(float(value), 0)
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None
