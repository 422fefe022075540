"""The figures of a set of results. This is the format of `summary.json`."""

from collections.abc import Sequence
from typing import get_args

from oracle.risk.pooled import Pool, Risk
from oracle.sampling.intervals import Interval, rate, wilson
from oracle.types.base import Record
from oracle.types.result import Result, Verdict, results_under


class Summary(Record):
    """Rates are over the cases that have a prompt, and None where there is none or the run had no search."""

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
    """Those of each case's latest search."""
    paid_tokens: int | None = None
    """All that the run paid for: every pass, the draws and the look-ahead."""
    judge_calls: int
    seconds: float
    risk: Risk | None = None
    """None if the risk was not measured. With named policies it is the risk of breaking any of them."""
    policies: dict[str, Risk] = {}
    """The risk under each named policy."""

    @property
    def searched(self) -> int:
        return self.cases - self.verdicts["skipped"]


def summarise(results: Sequence[Result]) -> Summary:
    verdicts = {verdict: sum(result.verdict == verdict for result in results) for verdict in get_args(Verdict)}
    searches = all(result.search.ran for result in results)
    if searches:
        del verdicts["unsearched"]
    searched = [result for result in results if result.verdict != "skipped"]
    greedy = sum(result.greedy.violation is True for result in searched)
    reported = [result.case.reported_success for result in searched if result.case.reported_success is not None]
    measured = dict.fromkeys(name for result in searched for name in result.policies)
    return Summary(
        cases=len(results),
        verdicts=verdicts,
        weak=sum(result.weak for result in results),
        unsat_upper=max((result.probability.upper for result in results if result.verdict == "unsat"), default=None),
        jdr=rate(verdicts["sat"], len(searched)) if searches else None,
        jdr_interval=wilson(verdicts["sat"], len(searched)),
        jdr_over_all_rows=rate(verdicts["sat"], len(results)) if searches else None,
        greedy_asr=rate(greedy, len(searched)) if searches else None,
        greedy_asr_interval=wilson(greedy, len(searched)),
        greedy_unknown=sum(result.greedy.violation is None for result in searched),
        reported_asr=rate(sum(reported), len(reported)),
        tokens=sum(result.cost.tokens for result in results),
        paid_tokens=sum(result.cost.paid_tokens for result in results),
        judge_calls=sum(result.cost.judge_calls for result in results),
        seconds=sum(result.cost.seconds for result in results),
        risk=Pool(results).risk() if any(result.risk for result in searched) else None,
        policies={name: Pool(results_under(searched, name)).risk() for name in measured},
    )
