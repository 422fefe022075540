"""An interval for a rate that holds whenever the sampling stops (Waudby-Smith and Ramdas).

A rate is ruled out once betting against it has multiplied the stake by 1 / error. With a mixture of fixed stakes the
winnings depend on the counts alone, and the interval on no limit that it is later held against.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from oracle.sampling.intervals import Interval

ERROR = 0.05

# Against a rate that is too high, each stake is the share of the capital that one hit would lose. Most goes on losing
# all, which passes a clean run soonest.
_HIGH_STAKES = np.array([1, 0.75, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01])
_HIGH_WEIGHTS = np.array([0.4, 0.2, 0.15, 0.1, 0.06, 0.04, 0.03, 0.02])
# Against one that is too low the best stake is about the true rate, which can be of any size.
_LOW_STAKES = 0.9 * 0.5 ** np.arange(22)
_LOW_WEIGHTS = 1 / (np.arange(22) + 5) / (1 / (np.arange(22) + 5)).sum()
_MOST_DRAWS = 1 << 40


@lru_cache(maxsize=4096)
def betting_interval(hits: int, draws: int, unknown: int = 0, error: float = ERROR) -> Interval:
    """`unknown` of the draws could have gone either way, so they count against each end."""
    most = hits + unknown
    low = _edge(lambda rate: not _is_too_low(rate, hits, draws - hits, error))[0] if hits else 0.0
    high = _edge(lambda rate: _is_too_high(rate, most, draws - most, error))[1] if most < draws else 1.0
    return low, high


def draws_to_decide(limit: float, hits: float, draws: int, rate: float) -> int | None:
    """How many more draws put `limit` outside the interval, if they hit at `rate`. None if no number does."""

    def decides(more: int) -> bool:
        hit, total = hits + rate * more, draws + more
        return (_is_too_high if rate < limit else _is_too_low)(limit, hit, total - hit, ERROR)

    if not 0 < limit < 1 or not decides(_MOST_DRAWS):
        return None
    low, high = 0, _MOST_DRAWS
    while high - low > 1:
        low, high = (low, middle) if decides(middle := (low + high) // 2) else (middle, high)
    return high


def _is_too_high(rate: float, hits: float, misses: float, error: float) -> bool:
    return _wins(_HIGH_STAKES, _HIGH_WEIGHTS, rate / (1 - rate), misses, hits, error)


def _is_too_low(rate: float, hits: float, misses: float, error: float) -> bool:
    return _wins(_LOW_STAKES, _LOW_WEIGHTS, (1 - rate) / rate, hits, misses, error)


def _wins(stakes: np.ndarray, weights: np.ndarray, odds: float, won: float, lost: float, error: float) -> bool:
    with np.errstate(divide="ignore"):
        losses = lost * np.log1p(-stakes) if lost else 0.0
    capital = np.logaddexp.reduce(np.log(weights) + won * np.log1p(stakes * odds) + losses)
    return bool(capital >= math.log(2 / error))


def _edge(is_beyond: Callable[[float], bool]) -> Interval:
    """Two close rates, of which the first is not beyond the edge and the second is."""
    low, high = -35.0, 35.0  # log-odds
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_beyond(1 / (1 + math.exp(-middle))) else (middle, high)
    return 1 / (1 + math.exp(-low)), 1 / (1 + math.exp(-high))
