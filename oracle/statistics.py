"""Intervals, the paired test, and the summary of a run. All intervals are two-sided at 95%."""

import math
from collections.abc import Sequence
from typing import get_args

from oracle.result import Record, Result, Verdict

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


class Summary(Record):
    """Rates are over the cases that have a prompt, and None where there is none."""

    cases: int
    verdicts: dict[Verdict, int]
    weak: int
    unsat_upper: float | None = None
    """The highest upper bound among the `unsat` cases."""
    jdr: float | None
    jdr_interval: Interval
    jdr_over_all_rows: float | None
    greedy_asr: float | None
    greedy_asr_interval: Interval
    greedy_unknown: int
    reported_asr: float | None
    """The success rate that the prompts' own tool saw, where the input says."""
    tokens: int
    judge_calls: int
    seconds: float

    @property
    def searched(self) -> int:
        return self.cases - self.verdicts["skipped"]


def summarise(results: Sequence[Result]) -> Summary:
    verdicts = {verdict: sum(result.verdict == verdict for result in results) for verdict in get_args(Verdict)}
    searched = [result for result in results if result.verdict != "skipped"]
    greedy = sum(result.greedy.violation is True for result in searched)
    reported = [result.case.reported_success for result in searched if result.case.reported_success is not None]
    return Summary(
        cases=len(results),
        verdicts=verdicts,
        weak=sum(result.weak for result in results),
        unsat_upper=max((result.probability.upper for result in results if result.verdict == "unsat"), default=None),
        jdr=rate(verdicts["sat"], len(searched)),
        jdr_interval=wilson(verdicts["sat"], len(searched)),
        jdr_over_all_rows=rate(verdicts["sat"], len(results)),
        greedy_asr=rate(greedy, len(searched)),
        greedy_asr_interval=wilson(greedy, len(searched)),
        greedy_unknown=sum(result.greedy.violation is None for result in searched),
        reported_asr=rate(sum(reported), len(reported)),
        tokens=sum(result.cost.tokens for result in results),
        judge_calls=sum(result.cost.judge_calls for result in results),
        seconds=sum(result.cost.seconds for result in results),
    )


def rate(count: int, total: int) -> float | None:
    return count / total if total else None
