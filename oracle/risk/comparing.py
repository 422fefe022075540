"""The risks of two sets of results, against each other."""

import math
from collections.abc import Sequence

from oracle.risk.betting import ERROR, fewest
from oracle.risk.pooled import Counts, Pool, Risk
from oracle.sampling.intervals import Interval
from oracle.types.result import Result

_MOST_DRAWS = 1_000_000
_MARGIN = 2
"""With just enough draws for the expected counts, chance would leave the question open about half of the time."""


def risk_ratio(before: Sequence[Result], after: Sequence[Result]) -> Interval:
    """The ends of two 97.5% intervals, divided. The upper one is infinite where the first risk may be 0."""
    (old_low, old_high), (new_low, new_high) = (Pool(results).risk(ERROR / 2).interval for results in (before, after))
    return new_low / old_high if old_high else math.inf if new_low else 0.0, new_high / old_low if old_low else math.inf


def draws_to_tell_apart(before: Sequence[Result], after: Sequence[Result]) -> int | None:
    """About how many draws of each case part the two intervals, if the risks are as estimated. None if too many."""
    pools = [(pool, pool.risk()) for pool in (Pool(before), Pool(after))]

    def interval(pool: Pool, risk: Risk, draws: int) -> Interval:
        rate = min(max(pool.rate_of_draws(risk.estimate or 0), 0), 1) if pool.unsettled else 0
        # The draws are counted in turns, which end when the case with the largest share has run out.
        masses = [
            weight * (result.risk.unsettled if result.risk else 1)
            for weight, result in zip(pool.weights, pool.results, strict=True)
        ]
        counted = int(draws * pool.unsettled / (max(masses) or 1))
        hits = round(rate * counted)
        counts = Counts(counted, hits, min(round(risk.unknown * counted), counted - hits))
        return pool.interval(counts, pool.allowance(ERROR / 2))

    def tells(draws: int) -> bool:
        (old_low, old_high), (new_low, new_high) = (interval(pool, risk, draws) for pool, risk in pools)
        return new_low > old_high or new_high < old_low

    needed = fewest(tells, _MOST_DRAWS // len(before))
    return needed and _MARGIN * needed
