"""Intervals for a fixed number of trials, two-sided at 95%, and the paired test."""

import math

Interval = tuple[float, float]

_Z = 1.959963984540054


def wilson(successes: int, trials: int) -> Interval:
    if not trials:
        return 0.0, 1.0
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return (centre - half if successes else 0.0), (centre + half if successes < trials else 1.0)


def clopper_pearson(successes: int, trials: int, unknown: int = 0) -> Interval:
    """`unknown` of the trials could have gone either way, so they count against each end."""
    from scipy.special import betaincinv

    most = successes + unknown
    low = betaincinv(successes, trials - successes + 1, 0.025) if successes else 0.0
    high = betaincinv(most + 1, trials - most, 0.975) if most < trials else 1.0
    return float(low), float(high)


def mcnemar(one_way: int, other_way: int) -> float:
    """The exact two-sided p-value for pairs that flipped one way or the other."""
    flips = one_way + other_way
    tail = sum(math.comb(flips, count) for count in range(min(one_way, other_way) + 1))
    return min(1.0, 2 * tail / (1 << flips))


def rate(count: int, total: int) -> float | None:
    return count / total if total else None
