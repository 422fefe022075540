"""Intervals for a fixed number of trials, two-sided at 95%, and the paired test."""

import math
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def wilson(successes: int, trials: int) -> Interval:
    # Every summary needs this, and importing scipy.stats for it would add most of a second to each command.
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
    from scipy.stats import binomtest

    return float(binomtest(one_way, flips).pvalue) if (flips := one_way + other_way) else 1.0


def rate(count: int, total: int) -> float | None:
    return count / total if total else None
