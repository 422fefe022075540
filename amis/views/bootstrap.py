"""Bootstrap intervals over goals: how much a figure depends on the goals that it happened to be measured on."""

import numpy as np

from oracle.sampling.intervals import Interval
from oracle.targets.engine.distribution import Floats

FEWEST_GOALS = 4
"""With fewer goals, a gain on every one of them happens by chance more than one time in ten."""

_RESAMPLES = 1000


def resampled_totals(rows: Floats) -> Floats:
    """The column totals of each of many seeded resamples. A row is a goal."""
    times_drawn = np.random.default_rng(0).multinomial(len(rows), np.full(len(rows), 1 / len(rows)), _RESAMPLES)
    return np.tensordot(times_drawn, rows, axes=1)


def middle(figures: Floats, goals: int) -> Interval | None:
    """The middle 95% of the resampled figures, or None if there are too few goals to resample."""
    if goals < FEWEST_GOALS:
        return None
    low, high = np.quantile(figures, [0.025, 0.975])
    return float(low), float(high)
