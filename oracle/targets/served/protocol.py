"""The requests that a rollout engine sends to a transport, and the conversion of answers into distributions."""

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
    """How many of the top tokens to score at each step. With 0, a sampler may score the chosen one, or none."""
    steps: int = 1
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    prefix: Tokens = ()

    @property
    def tokens(self) -> Tokens:
        """The prompt followed by the reply's prefix, which together are the sampler's prompt."""
        return self.prompt + self.prefix

    @property
    def entries(self) -> int:
        """The most tokens that an answer can list or echo, which sets the limit on its size."""
        return len(self.tokens) + self.steps * (self.listed + 1)


@dataclass(frozen=True, slots=True)
class Step:
    token: int
    scores: dict[int, float]
    """The scores of the top tokens and the chosen one. A token that the decoder removed has -inf, or no entry."""

    @property
    def own_log_prob(self) -> float:
        if not math.isfinite(score := self.scores[self.token]):
            raise FloatingPointError(NOT_FINITE)
        return score

    @property
    def mass(self) -> float:
        with np.errstate(over="ignore"):  # the scores may be logits
            return float(np.exp(list(self.scores.values())).sum())


class Transport(Protocol):
    name: str
    batch_rows: int
    context_length: int

    def complete(self, requests: Sequence[Completion]) -> list[list[Step]]:
        """Returns one or more steps for each request. Raises ValueError on a rejection, and RunError on a failure."""

    def close(self) -> None: ...


def rounding(terms: int) -> float:
    """Returns how far from 1 the sum of `terms` probabilities can be, if they were normalised in float32.

    A sum near 1 loses each term under 2**-24. SIMD code sums in eight or more lanes, and only one holds the top term.
    """
    return 1e-6 + terms * 2**-27


def read_distribution(step: Step, request: Completion, width: int, vocabulary: int, taken: int | None) -> Distribution:
    """Lists the top `width` tokens and `taken`. It chooses `taken` if that has a score, or else the likeliest."""
    if request.decoding.temperature == 0:
        return Distribution(np.array([step.token]), np.zeros(1))
    tokens, scores = np.array(list(step.scores)), np.array(list(step.scores.values()))
    # A token that was returned only because it was drawn must not displace one that it ties with.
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
    """Returns upper bounds on the total mass of the tokens that were not returned, and on each one's log-probability.

    The mass includes a margin for rounding. The sampler draws the tokens itself, so no draw lands in that margin.
    """
    if len(step.scores) < request.listed or len(step.scores) >= vocabulary:
        return 0.0, -math.inf
    ceiling, top_k = sorted(step.scores.values(), reverse=True)[request.listed - 1], request.decoding.top_k
    missing = max(1 - step.mass, 0.0) + rounding(min(top_k or vocabulary, vocabulary))
    # Beyond the k-th token a sampler keeps only those that tie with it, and such a tie would show as missing mass.
    if 0 < top_k <= request.listed and missing < math.exp(ceiling) / 2:
        return 0.0, -math.inf
    return min(missing, (vocabulary - len(step.scores)) * math.exp(ceiling)), ceiling
