"""The numbers behind the report's bars and pictures."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from oracle.types.result import Result

_FEWEST_DECADES, _MOST_DECADES = 4, 12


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


@dataclass(frozen=True)
class BudgetCurve:
    """The share of cases that had a witness after so many tokens each."""

    found: list[int]
    """The tokens at which each witness came, in rising order."""
    cases: int
    end: int
    is_open: bool
    """Some cases timed out, so nothing is known beyond `end`."""

    def at(self, tokens: float) -> float:
        return bisect_right(self.found, tokens) / self.cases


def budget_curve(results: Sequence[Result]) -> BudgetCurve | None:
    if not (searched := [result for result in results if result.verdict != "skipped" and result.search.ran]):
        return None
    found = sorted(max(_tokens_to_witness(result), 1) for result in searched if result.witness)
    end = max([1, *found, *(result.cost.tokens for result in searched)])
    return BudgetCurve(found, len(searched), end, any(result.verdict == "timeout" for result in searched))


def _tokens_to_witness(result: Result) -> int:
    """A witness that only a draw or the look-ahead found counts as found after all of the case's tokens."""
    in_search = result.search.first_witness_tokens
    return result.cost.tokens + result.cost.estimate_tokens if in_search is None else in_search
