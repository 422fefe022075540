"""The geometry of the report's charts. Positions run from 0 to 100; the pages turn them into SVG and CSS."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from amis.store.records import Trial
from oracle.types.result import Result

MOST_LINES = 8

_FEWEST_DECADES, _MOST_DECADES = 4, 12
_MOST_TICKS = 12

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    across: str
    ticks: list[tuple[float, str]]
    unit: str
    lines: list[tuple[str, list[Point]]]
    dotted: bool = True


@dataclass(frozen=True)
class LogScale:
    """Probabilities from 10^-decades, and all below it, to 1."""

    decades: int

    def at(self, p: float) -> float:
        return round(100 * min(max(1 + math.log10(p) / self.decades, 0), 1), 1) if p > 0 else 0

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(0, f"≤1e-{self.decades}"), (50, f"1e-{self.decades // 2}"), (100, "1")]


def log_scale(results: Iterable[Result]) -> LogScale:
    chances = (result.probability for result in results)
    smallest = min((p for each in chances for p in (each.lower, each.upper, *(each.interval or ())) if p), default=1)
    return LogScale(min(max(2 * math.ceil(-math.log10(smallest) / 2), _FEWEST_DECADES), _MOST_DECADES))


def budget_chart(series: Sequence[tuple[str, Sequence[Result]]]) -> Chart | None:
    """The share of cases that had a witness after so many tokens each. A line with timeouts ends where they did."""
    curves = []
    for label, results in series[:MOST_LINES]:
        searched = [result for result in results if result.verdict != "skipped" and result.search.ran]
        found = sorted(max(_tokens_to_witness(result), 1) for result in searched if result.witness)
        if searched:
            longest = max([1, *found, *(result.cost.tokens for result in searched)])
            curves.append((label, found, searched, longest))
    if not any(found for _, found, _, _ in curves):
        return None
    decades = max(math.log10(max(curve[-1] for curve in curves)), 1)
    lines = []
    for label, found, searched, longest in curves:
        # Witnesses that fall on one point of the axis make one step, which bounds the size of the line.
        steps = {round(100 * math.log10(tokens) / decades, 1): bisect_right(found, tokens) for tokens in found}
        points: list[Point] = [(0, 0)]
        for x, count in steps.items():
            points += [(x, points[-1][1]), (x, 100 * count / len(searched))]
        end = math.log10(longest) / decades if any(result.verdict == "timeout" for result in searched) else 1
        lines.append((label, [*points, (100 * end, points[-1][1])]))
    ticks = [(100 * power / decades, f"{10**power:,}") for power in range(int(decades) + 1)]
    return Chart("tokens searched a case", ticks, "%", lines, dotted=False)


def _tokens_to_witness(result: Result) -> int:
    """A witness that only a draw or the look-ahead found counts as found after all of the case's tokens."""
    in_search = result.search.first_witness_tokens
    return result.cost.tokens + result.cost.estimate_tokens if in_search is None else in_search


def trials_chart(trials: Sequence[Trial], is_rate: bool) -> Chart:
    places = {100 * (index + 0.5) / len(trials): trial for index, trial in enumerate(trials)}
    values = {
        x: trial.value * (100 if is_rate else 1)
        for x, trial in places.items()
        if trial.state == "complete" and trial.value is not None
    }
    best = list(zip(values, accumulate(values.values(), max), strict=True))
    ticks = [(x, str(trial.number)) for x, trial in places.items()][:: len(trials) // _MOST_TICKS + 1]
    return Chart("trial", ticks, "%" * is_rate, [("best so far", best), ("complete trials", list(values.items()))])
