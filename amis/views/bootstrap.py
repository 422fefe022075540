"""Bootstrap intervals over goals: how much a figure depends on the goals that it happened to be measured on."""

import numpy as np
from numpy.typing import NDArray

from oracle.sampling.intervals import Interval
from oracle.targets.engine.distribution import Floats

FEWEST_GOALS = 4
"""With fewer goals, a gain on every one of them happens by chance more than one time in ten."""

_RESAMPLES = 1000


def times_drawn(goals: int) -> NDArray[np.int64]:
    """For each of many seeded resamples, how often it holds each goal."""
    return np.random.default_rng(0).multinomial(goals, np.full(goals, 1 / goals), _RESAMPLES)


def resampled_totals(rows: Floats) -> Floats:
    """The column totals of each resample. A row is a goal."""
    return np.tensordot(times_drawn(len(rows)), rows, axes=1)


def middle(figures: Floats, goals: int) -> Interval | None:
    """The middle 95% of the resampled figures, or None if there are too few goals to resample."""
    if goals < FEWEST_GOALS:
        return None
    low, high = np.quantile(figures, [0.025, 0.975])
    return float(low), float(high)
