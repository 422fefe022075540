"""The transport to a vLLM server, over its completions endpoint. vLLM need not be installed on this machine."""

import math
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from oracle.targets.engine.base import Tokens
from oracle.targets.served.client import Client, address_of
from oracle.targets.served.protocol import Completion, Step
from oracle.targets.vllm.sampling import sampling
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError, short
from oracle.types.settings import ModelSettings

_CONCURRENCY = 64
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_REMOVED = -9999
"""The score that vLLM sends in place of minus infinity, which JSON cannot represent."""


class ServerTransport:
    remedy = "restart it with --logprobs-mode processed_logprobs --max-logprobs 4096"

    def __init__(self, settings: ModelSettings, vocabulary: int) -> None:
        concurrency = settings.concurrency or _CONCURRENCY
        self.name = f"the vLLM server at {settings.api_base}"
        # Rollouts end at different times, and a deep queue keeps the server busy until the last.
        self.batch_rows = 4 * concurrency
        self.model = settings.model
        self._client = Client(self.name, "vLLM", address_of(settings), settings.timeout, concurrency)
        with self._client.connecting():
            self.context_length, self.loaded = self._client.ask("/v1/models", None, self._read_card, patient=False)
            if not settings.tokenizer and _is_another_model(settings.model, self.loaded[0]):
                raise InputError(
                    f"model {settings.model}: {self.name} runs {self.loaded[0]} under that name; to test that model, "
                    f"add --tokenizer {self.loaded[0]}"
                )
            self.max_logprobs = self._find_max_logprobs(vocabulary)

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        common = {"model": self.model, "return_tokens_as_token_ids": True}
        return self._client.ask_all(
            "/v1/completions",
            [(common | {"prompt": each.tokens} | sampling(each), partial(_read_steps, each)) for each in requests],
            entries=max((request.entries for request in requests), default=0),
        )

    def tokenize(self, request: dict[str, Any]) -> Tokens:
        """Returns the server's tokens for a text or a chat request."""
        body = {"model": self.model, "add_special_tokens": False, **request}
        return self._client.ask("/tokenize", body, lambda answer: tuple(map(int, answer["tokens"])))

    def close(self) -> None:
        self._client.close()

    def _read_card(self, answer: Any) -> tuple[int, list[str]]:
        """Returns the context length, and the checkpoints that the server loaded: any adapter, and then the model."""
        cards = {card["id"]: card for card in answer["data"]}
        if self.model not in cards:
            raise InputError(f"model {self.model}: {self.name} serves only {short(', '.join(cards))}")
        chain = [cards[name] for name in (self.model, cards[self.model].get("parent")) if name in cards]
        loaded = [short(card.get("root") or card["id"]) for card in chain]
        return int(chain[-1].get("max_model_len") or sys.maxsize), loaded

    def _find_max_logprobs(self, vocabulary: int) -> int:
        """Finds the server's `--max-logprobs`, which it reveals only when it rejects a request for more."""
        try:
            self.complete([Completion((0,), Decoding(), listed=vocabulary)])
        except ValueError as error:
            if limit := re.search(r"max allowed: (\d+)", str(error)):
                return int(limit[1])
            raise
        return vocabulary


def _is_another_model(named: str, loaded: str) -> bool:
    """Whether the server is known to have loaded something else. A path on another machine tells nothing."""
    if Path(named).is_dir() and Path(loaded).is_dir():
        return not Path(named).samefile(loaded)
    return named != loaded and bool(_HUB_NAME.fullmatch(loaded))


def _read_steps(request: Completion, answer: Any) -> list[Step]:
    found = answer["choices"][0]["logprobs"]
    steps = [_step(*pair) for pair in zip(found["tokens"], found["top_logprobs"], strict=True)]
    if not 0 < len(steps) <= request.steps or any(len(step.scores) < request.listed for step in steps):
        raise ValueError("it returned a different number of tokens or log-probabilities than was requested")
    return steps


def _step(taken: str, listed: dict[str, float]) -> Step:
    scores = {_token_id(name): -math.inf if score <= _REMOVED else score for name, score in listed.items()}
    return Step(_token_id(taken), scores)


def _token_id(name: str) -> int:
    return int(name.partition("token_id:")[2])
