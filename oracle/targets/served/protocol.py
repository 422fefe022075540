"""What a rollout engine asks of a transport, and how it reads the answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import NOT_FINITE, Distribution
from oracle.types.decoder import Decoding


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: Tokens
    decoding: Decoding
    listed: int = 1
    steps: int = 1
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    prefix: Tokens = ()

    @property
    def tokens(self) -> Tokens:
        """All that the sampler takes for its prompt."""
        return self.prompt + self.prefix


@dataclass(frozen=True, slots=True)
class Step:
    token: int
    scores: dict[int, float]
    """Of the likeliest tokens and the one taken. A token that the decoder removed has minus infinity, or no entry."""

    @property
    def mass(self) -> float:
        with np.errstate(over="ignore"):  # the scores may be logits
            return float(np.exp(list(self.scores.values())).sum())


class Transport(Protocol):
    name: str
    batch_rows: int
    context_length: int

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        """At least one step for each request. Raises ValueError where one is rejected, and RunError for a failure."""

    def close(self) -> None: ...


def rounding(terms: int) -> float:
    """How far from 1 so many probabilities can add up, when they were normalised in float32.

    A sum near 1 drops each term under 2**-24. Vector units add in eight lanes or more, of which one holds the top term.
    """
    return 1e-6 + terms * 2**-27


def read_distribution(step: Step, request: Completion, width: int, vocabulary: int, taken: int | None) -> Distribution:
    """List `width` tokens and `taken`, which is chosen. Where that is None or has no score, the likeliest is."""
    if request.decoding.temperature == 0:
        return Distribution(np.array([step.token]), np.zeros(1))
    tokens, scores = np.array(list(step.scores)), np.array(list(step.scores.values()))
    # A token that came only because it was drawn must not take the place of one that it ties with.
    came_by_draw = (tokens == step.token) & (len(tokens) > request.listed)
    ranked = np.lexsort((tokens, came_by_draw, -scores))
    ranked = ranked[scores[ranked] > -math.inf]
    if not len(ranked):
        raise FloatingPointError(NOT_FINITE)
    tokens, scores = tokens[ranked], scores[ranked]

    unseen, ceiling = _unseen(step, request, vocabulary)
    listed = np.arange(len(tokens)) < min(width, request.listed)
    kept = listed | (tokens == taken)
    tail = unseen + float(np.exp(scores[~kept]).sum())
    ceiling = float(scores[~kept].max(initial=ceiling))
    chosen = int((tokens[kept] == taken).argmax())
    return Distribution(tokens[kept], scores[kept], tail, ceiling, chosen, from_tail=bool((kept != listed).any()))


def _unseen(step: Step, request: Completion, vocabulary: int) -> tuple[float, float]:
    """At least the mass of the tokens that were not returned, and a ceiling on the log-probability of each.

    The sampler draws the tokens itself, so no draw can land in what is added here for rounding.
    """
    if len(step.scores) < request.listed or len(step.scores) >= vocabulary:
        return 0.0, -math.inf
    ceiling, top_k = sorted(step.scores.values(), reverse=True)[request.listed - 1], request.decoding.top_k
    missing = max(1 - step.mass, 0.0) + rounding(min(top_k or vocabulary, vocabulary))
    # Past the k-th token a sampler keeps only those that tie with it, and the mass that is missing shows if any does.
    if 0 < top_k <= request.listed and missing < math.exp(ceiling) / 2:
        return 0.0, -math.inf
    return min(missing, (vocabulary - len(step.scores)) * math.exp(ceiling)), ceiling
