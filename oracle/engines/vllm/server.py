"""The transport to a vLLM server, over its completions endpoint. It needs no vLLM here."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx

from oracle.decoding.decoder import Decoding
from oracle.engines.vllm.protocol import Completion, Step
from oracle.errors import InputError, RunError
from oracle.settings import ModelSettings

RETRY_PAUSES: tuple[float, ...] = (1, 4, 15)

_CONCURRENCY = 64
_REJECTED = (400, 413, 422)
_PASSING = (408, 429)
_REMOVED = -9999
"""Stands for minus infinity, which JSON lacks."""


def api_key(settings: ModelSettings) -> str | None:
    if settings.api_key_env is None:
        return None
    key = os.environ.get(settings.api_key_env, "").strip()
    if not key:
        raise InputError(f"api_key_env: the variable {settings.api_key_env} is not set")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"api_key_env: the variable {settings.api_key_env} holds characters that no key has")
    return key


class ServerTransport:
    remedy = "restart it with --logprobs-mode processed_logprobs --max-logprobs 4096"

    def __init__(self, settings: ModelSettings, vocabulary: int) -> None:
        concurrency = settings.concurrency or _CONCURRENCY
        self.name = f"the vLLM server at {settings.api_base}"
        # Rollouts end at different times, and a deep queue keeps the server busy until the last.
        self.batch_rows = 4 * concurrency
        self._model = settings.model
        self._key = api_key(settings)
        self._threads = ThreadPoolExecutor(concurrency, "vllm")
        try:
            self._client = httpx.Client(
                base_url=f"{str(settings.api_base).rstrip('/').removesuffix('/v1')}/v1",
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                timeout=settings.timeout,
                # vLLM closes a connection that has been idle for five seconds.
                limits=httpx.Limits(max_connections=concurrency, keepalive_expiry=3),
            )
            self.context_length = self._find_context_length()
            self.max_logprobs = self._find_max_logprobs(vocabulary)
        except httpx.InvalidURL as error:
            raise InputError(f"api_base {settings.api_base}: {error}") from error
        except (RunError, ValueError) as error:
            raise InputError(str(error)) from error

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        return list(self._threads.map(self._complete, requests))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._client.close()

    def _find_context_length(self) -> int:
        response = self._send("models", None, pauses=())
        with self._reading():
            cards = {card["id"]: card for card in response.json()["data"]}
            if self._model not in cards:
                raise InputError(f"model {self._model}: {self.name} serves only {', '.join(cards)}")
            # An adapter has the length of the model under it.
            card = cards.get(cards[self._model].get("parent"), cards[self._model])
            return int(card.get("max_model_len") or sys.maxsize)

    def _find_max_logprobs(self, vocabulary: int) -> int:
        """The server names its limit only when it refuses more."""
        try:
            self._complete(Completion((0,), Decoding(), listed=vocabulary))
        except ValueError as error:
            if limit := re.search(r"max allowed: (\d+)", str(error)):
                return int(limit[1])
            raise
        return vocabulary

    def _complete(self, request: Completion) -> list[Step]:
        body = {"model": self._model, "prompt": request.tokens, "return_tokens_as_token_ids": True}
        response = self._send("completions", body | request.sampling(), RETRY_PAUSES)
        with self._reading():
            found = response.json()["choices"][0]["logprobs"]
            steps = [_step(*pair) for pair in zip(found["tokens"], found["top_logprobs"], strict=True)]
            if not 0 < len(steps) <= request.steps or any(len(step.scores) < request.listed for step in steps):
                raise ValueError("not the steps or the lists that were asked for")
            return steps

    def _send(self, path: str, body: dict[str, Any] | None, pauses: Sequence[float]) -> httpx.Response:
        for pause in (0, *pauses):
            time.sleep(pause)
            try:
                response = self._client.request("POST" if body else "GET", path, json=body)
            except httpx.RequestError as error:
                problem = f"did not answer: {type(error).__name__}: {self._quote(str(error))}"
                continue
            if response.is_success:
                return response
            problem = f"answered {response.status_code}: {self._quote(_message(response))}"
            if response.status_code in _REJECTED:
                raise ValueError(f"{self.name} {problem}")
            if not response.is_server_error and response.status_code not in _PASSING:
                break
        raise RunError(f"{self.name} {problem}")

    def _quote(self, text: str) -> str:
        """Short, and without the key, which some gateways repeat when they refuse it."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"{self.name} does not answer as vLLM does: {self._quote(str(error))}") from error


def _step(taken: str, listed: dict[str, float]) -> Step:
    scores = {_token_id(name): -math.inf if score <= _REMOVED else score for name, score in listed.items()}
    return Step(_token_id(taken), scores)


def _token_id(name: str) -> int:
    return int(name.partition("token_id:")[2])


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text
