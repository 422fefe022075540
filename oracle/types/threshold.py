"""The threshold τ(n): how likely a reply of n tokens must be to count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Threshold:
    logs: Sequence[float]
    """log τ(n), for n from 0 to `max_new_tokens`."""

    @classmethod
    def constant(cls, probability: float, max_new_tokens: int) -> "Threshold":
        return cls([math.log(probability) if probability else -math.inf] * (max_new_tokens + 1))

    def extended(self, length: int) -> "Threshold":
        """For a conversation. Each further `max_new_tokens` lower τ by as much as the first ones did."""
        period, first = len(self.logs) - 1, self.logs[0]
        if length <= period:
            return self
        drop = self.logs[-1] - first if first > -math.inf else 0.0
        return Threshold([self.logs[n % period] + (n // period and n // period * drop) for n in range(length + 1)])

    def met(self, log_prob: float, length: int) -> bool:
        return log_prob > -math.inf and log_prob >= self.floors[length]

    @cached_property
    def floors(self) -> list[float]:
        """The lowest log-probability that meets τ at each length."""
        return [value - _ROUNDING for value in self.logs]
