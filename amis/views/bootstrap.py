"""How far a figure hangs on the goals that it happened to be measured on."""

import numpy as np

from oracle.sampling.intervals import Interval
from oracle.targets.engine.distribution import Floats

FEWEST_GOALS = 4
"""With fewer, even a gain on every goal is chance more than one time in ten."""

_RESAMPLES = 1000


def resampled_totals(rows: Floats) -> Floats:
    """The column totals of each of many seeded resamples. A row is a goal."""
    times_drawn = np.random.default_rng(0).multinomial(len(rows), np.full(len(rows), 1 / len(rows)), _RESAMPLES)
    return np.tensordot(times_drawn, rows, axes=1)


def middle(figures: Floats, goals: int) -> Interval | None:
    """Their middle 95%. None for so few goals that resampling says nothing."""
    if goals < FEWEST_GOALS:
        return None
    low, high = np.quantile(figures, [0.025, 0.975])
    return float(low), float(high)
