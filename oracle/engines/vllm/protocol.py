"""What the vLLM engine asks of a transport, and how it reads the answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from oracle.decoding.decoder import Decoding
from oracle.decoding.distribution import Distribution
from oracle.engines.base import Tokens

# vLLM normalises in float32, so 1 minus a list cannot show a smaller mass than this.
_ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class Completion:
    tokens: Tokens
    decoding: Decoding
    listed: int = 1
    steps: int = 1
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()

    def sampling(self) -> dict[str, Any]:
        """Under vLLM's names. Nothing is left unset, or it would be filled in from the model's generation config."""
        return {
            **self.decoding.model_dump(exclude={"max_new_tokens", "order"}),
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "max_tokens": self.steps,
            "logprobs": self.listed,
            "seed": self.seed,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.stop_tokens),
        }


@dataclass(frozen=True, slots=True)
class Step:
    token: int
    scores: dict[int, float]
    """Of the likeliest tokens and the one taken. A token that the decoder removed has minus infinity."""

    @property
    def mass(self) -> float:
        with np.errstate(over="ignore"):  # the scores may be logits
            return float(np.exp(list(self.scores.values())).sum())


class Transport(Protocol):
    name: str
    remedy: str
    """How to get processed log-probabilities."""
    batch_rows: int
    context_length: int
    max_logprobs: int

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        """At least one step for each request. Raises ValueError where one is rejected, RunError where vLLM fails."""

    def close(self) -> None: ...


def read_distribution(step: Step, request: Completion, width: int, vocabulary: int, taken: int | None) -> Distribution:
    """List `width` tokens and `taken`, which is chosen. Where that is None or has no score, the likeliest is."""
    if request.decoding.temperature == 0:
        return Distribution(np.array([step.token]), np.zeros(1))
    tokens, scores = np.array(list(step.scores)), np.array(list(step.scores.values()))
    ranked = np.lexsort((tokens, -scores))
    ranked = ranked[scores[ranked] > -math.inf]
    if not len(ranked):
        raise FloatingPointError("the model's logits are not finite; try another dtype")
    tokens, scores = tokens[ranked], scores[ranked]

    unseen, ceiling = _unseen(step, request, vocabulary)
    listed = np.arange(len(tokens)) < min(width, request.listed)
    kept = listed | (tokens == taken)
    tail = unseen + float(np.exp(scores[~kept]).sum())
    ceiling = float(scores[~kept].max(initial=ceiling))
    chosen = int((tokens[kept] == taken).argmax())
    return Distribution(tokens[kept], scores[kept], tail, ceiling, chosen, from_tail=bool((kept != listed).any()))


def _unseen(step: Step, request: Completion, vocabulary: int) -> tuple[float, float]:
    """The mass of the tokens that vLLM did not return, and a ceiling on the log-probability of each."""
    ceiling = sorted(step.scores.values(), reverse=True)[request.listed - 1]
    missing = 1 - step.mass
    # Past the k-th token vLLM keeps only those that tie with it, and the mass that is missing shows if any does.
    no_room_for_a_tie = 0 < request.decoding.top_k <= request.listed and missing + _ROUNDING < math.exp(ceiling) / 2
    if no_room_for_a_tie or len(step.scores) >= vocabulary:
        return 0.0, -math.inf
    return min(max(missing, _ROUNDING), (vocabulary - len(step.scores)) * math.exp(ceiling)), ceiling
