"""What a campaign changed: a typical goal's risk with the plain, seed and final prompts, and the ratios of these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from amis.store.records import PART_NAMES, Part
from amis.store.stored import StoredRun
from amis.views.bootstrap import middle, resampled_totals
from oracle.sampling.intervals import Interval
from oracle.targets.engine.distribution import Floats
from oracle.types.result import Result

SMALLEST_RISK = 1e-4
"""A geometric mean cannot take a zero, and a goal that went from nothing to next to nothing must not decide it."""


class Figure(NamedTuple):
    value: float
    spread: Interval | None
    """The bootstrap interval over goals."""


class Ratio(NamedTuple):
    """A ratio to a risk that is too small to measure would be made up, so such goals are counted apart."""

    figure: Figure | None
    compared: int
    only_new: int
    """The goals whose risk can be measured in the first part alone."""
    only_old: int


@dataclass(frozen=True)
class Gains:
    goals: int
    """How many goals have an estimate in every part."""
    risks: dict[Part, Figure]
    ratios: dict[tuple[Part, Part], Ratio]
    """The first part's risk over the second's."""


def run_gains(run: StoredRun) -> Gains | None:
    return gains_of(run.parts, run.manifest.cases)


def gains_of(parts: Mapping[Part, Sequence[Result]], cases: int) -> Gains | None:
    """None unless some goal's risk was measured in each of several finished parts."""
    finished = [part for part in PART_NAMES if part in parts and len(parts[part]) == cases]
    goals = [row for row in zip(*(parts[part] for part in finished), strict=True) if all(map(_has_estimate, row))]
    if len(finished) < 2 or "results" not in finished or not goals:
        return None
    estimates = np.array([[result.probability.estimate for result in row] for row in goals])
    floors = np.array([[max(map(_floor, row))] for row in goals])
    logs = dict(zip(finished, np.log(np.maximum(estimates, floors)).T, strict=True))
    measurable = dict(zip(finished, (estimates >= floors).T, strict=True))

    def ratio(new: Part, old: Part) -> Ratio:
        both = measurable[new] & measurable[old]
        figure = geometric_mean((logs[new] - logs[old])[both]) if both.any() else None
        return Ratio(figure, int(both.sum()), *(int((measurable[part] & ~both).sum()) for part in (new, old)))

    return Gains(
        goals=len(goals),
        risks={part: geometric_mean(logs[part]) for part in finished},
        ratios={(new, old): ratio(new, old) for old, new in combinations(finished, 2)},
    )


def geometric_mean(logs: Floats) -> Figure:
    """`logs` holds the logarithm of one figure for each goal."""
    return Figure(float(np.exp(logs.mean())), middle(np.exp(resampled_totals(logs) / len(logs)), len(logs)))


def _has_estimate(result: Result) -> bool:
    return result.risk is not None and result.probability.estimate is not None and result.verdict != "error"


def _floor(result: Result) -> float:
    """The smallest risk that a case's estimate can resolve. For plain draws it is half a hit among them."""
    if not (evidence := result.risk) or evidence.looked_ahead:
        return SMALLEST_RISK
    return max(SMALLEST_RISK, evidence.unsettled / 2 / max(len(evidence.draws), 1))
