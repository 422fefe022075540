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

    def met(self, log_prob: float, length: int) -> bool:
        return log_prob > -math.inf and log_prob >= self.floors[length]

    @cached_property
    def floors(self) -> list[float]:
        """The lowest log-probability that meets τ at each length."""
        return [value - _ROUNDING for value in self.logs]
