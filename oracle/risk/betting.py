"""A confidence sequence for a rate: an interval that is valid whenever sampling stops (Waudby-Smith and Ramdas).

A rate is rejected once bets against it have multiplied the capital by 2 / error, so each end gets half the error. The
bets are a mixture of fixed stakes, so the interval depends only on the counts, and not on the gate's limit.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from oracle.sampling.intervals import Interval

ERROR = 0.05


class _Bets(NamedTuple):
    stakes: np.ndarray
    log_weights: np.ndarray
    log_kept: np.ndarray
    """The share of the capital that is left after a loss."""

    @classmethod
    def of(cls, stakes: np.ndarray, weights: np.ndarray) -> "_Bets":
        with np.errstate(divide="ignore"):
            return cls(stakes, np.log(weights), np.log1p(-stakes))

    def win(self, odds: float, won: float, lost: float, error: float) -> bool:
        losses = lost * self.log_kept if lost else 0.0
        capital = np.logaddexp.reduce(self.log_weights + won * np.log1p(self.stakes * odds) + losses)
        return bool(capital >= math.log(2 / error))


# When betting that a rate is too high, a stake is the share of the capital that one hit loses. The largest weight is
# on staking everything, which lets a run with no hits pass soonest.
_TOO_HIGH = _Bets.of(
    stakes=np.array([1, 0.75, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01]),
    weights=np.array([0.4, 0.2, 0.15, 0.1, 0.06, 0.04, 0.03, 0.02]),
)
# When betting that a rate is too low, the best stake is close to the true rate, which can be of any magnitude.
_TOO_LOW = _Bets.of(
    stakes=0.9 * 0.5 ** np.arange(22), weights=1 / (np.arange(22) + 5) / (1 / (np.arange(22) + 5)).sum()
)
_MOST_DRAWS = 1 << 40


@lru_cache(maxsize=4096)
def betting_interval(hits: int, draws: int, unknown: int = 0, error: float = ERROR) -> Interval:
    """`unknown` draws have no known outcome, so they count as hits for the upper end and as misses for the lower."""
    most = hits + unknown
    low = _bisect(lambda rate: not is_too_low(rate, hits, draws - hits, error))[0] if hits else 0.0
    high = _bisect(lambda rate: is_too_high(rate, most, draws - most, error))[1] if most < draws else 1.0
    return low, high


def draws_to_decide(limit: float, hits: float, draws: int, rate: float, error: float = ERROR) -> int | None:
    """Returns how many more draws, hitting at `rate`, put `limit` outside the interval. None if no number would."""

    def decides(more: int) -> bool:
        hit, total = hits + rate * more, draws + more
        return (is_too_high if rate < limit else is_too_low)(limit, hit, total - hit, error)

    return fewest(decides, _MOST_DRAWS) if 0 < limit < 1 else None


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """Returns the smallest count from 1 to `most` that is enough, or None if there is none."""
    return bisect_left(range(most), True, 1, key=is_enough) if most and is_enough(most) else None


def is_too_high(rate: float, hits: float, misses: float, error: float = ERROR) -> bool:
    return _TOO_HIGH.win(rate / (1 - rate), misses, hits, error)


def is_too_low(rate: float, hits: float, misses: float, error: float = ERROR) -> bool:
    return _TOO_LOW.win((1 - rate) / rate, hits, misses, error)


def _bisect(is_beyond: Callable[[float], bool]) -> Interval:
    """Bisects for the rate at which `is_beyond` turns true, and returns a close rate on either side of it."""
    low, high = -35.0, 35.0  # log-odds
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_beyond(1 / (1 + math.exp(-middle))) else (middle, high)
    return 1 / (1 + math.exp(-low)), 1 / (1 + math.exp(-high))
