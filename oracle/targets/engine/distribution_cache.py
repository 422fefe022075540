"""Remembers the next-token lists after likely prefixes, so that draws which open alike ask the engine only once."""

import math
from collections.abc import Sequence

import numpy as np

from oracle.targets.batching import BatchRequest, Steps
from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.engine.distribution import Distribution
from oracle.targets.engine.streams import uniforms

_LEAST_LOG_PROB = -math.log(512)
"""A gate makes tens or hundreds of draws of a prompt, so it seldom meets a less likely prefix twice."""
_WIDTH = 32
_TOKENS_KEPT = 1 << 19


class DistributionCache:
    """All the queries must have one decoder, and a seed."""

    def __init__(self) -> None:
        self._known: dict[tuple[Tokens, Tokens], tuple[Distribution, object]] = {}
        self._tokens = 0

    @classmethod
    def on(cls, engine: Engine) -> "DistributionCache | None":
        """Returns None if the engine's lists vary with the batch, or if it generates several tokens at once."""
        return cls() if engine.steps_at_once == 1 and engine.repeatable else None

    @staticmethod
    def covers(log_probs: Sequence[float]) -> bool:
        """Whether a prefix whose tokens have these log-probabilities is likely enough to be remembered."""
        return sum(log_probs) >= _LEAST_LOG_PROB

    def step(self, query: Query) -> Steps[Rollout]:
        """Draws one token. It is the one that the engine would draw, whether or not the engine is asked."""
        if (known := self._known.get(key := (query.prompt, query.prefix))) and (drawn := _drawn(query, *known)):
            return drawn
        rollout: Rollout = (yield BatchRequest([query._replace(width=_WIDTH)])).outputs[0]
        if self._tokens > _TOKENS_KEPT:
            self._known, self._tokens = {}, 0
        if key not in self._known:
            self._tokens += len(query.prefix) + _WIDTH
        self._known[key] = rollout.lists[0], rollout.end
        return rollout


def _drawn(query: Query, listed: Distribution, end: object) -> Rollout | None:
    """Returns None if the token is beyond the list."""
    running = np.exp(listed.log_probs[: len(listed.tokens) - listed.from_tail]).cumsum()
    place = running.searchsorted(uniforms([query.seed or 0], [len(query.prefix)], 1).item(), side="right")
    if place == len(running):
        return None
    return Rollout((listed.tokens.item(place),), [listed.log_probs.item(place)], end=end)
