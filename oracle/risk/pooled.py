"""The risk of a set of cases, from their results alone.

Each case has its own numbered draws. A seeded random sequence picks the case for each turn, with probability
proportional to its weight times its unsettled mass. The interval takes the draws in the order of those turns, up to the
first that is missing, so the order in which they finished plays no part.
"""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Literal

from oracle.risk.betting import ERROR, betting_interval, draws_to_decide
from oracle.sampling.draws import CLEAN_AT_LIMIT, UNKNOWN, VIOLATION
from oracle.sampling.intervals import Interval
from oracle.types.base import Record
from oracle.types.reasons import Reason
from oracle.types.result import Evidence, Result

Decision = Literal["passed", "failed", "undecided"]

FREE_TURNS = 10_000
"""A turn of a case that failed costs no draw, so such turns need a limit of their own."""


class Risk(Record):
    """The chance that one reply violates, averaged over cases by their weights."""

    estimate: float | None
    """It leaves out the replies that are `unknown`, and it can miss a rare way to violate altogether."""
    interval: Interval
    """Holds 95% of the time, whenever the drawing stopped."""
    spread: Interval | None = None
    by_rule: dict[str, float] = {}
    draws: int = 0
    hits: int = 0
    unknown_draws: int = 0
    reasons: dict[Reason, int] = {}
    """The unknown draws by their reason, with the commonest first."""
    retries: int = 0
    """How many requests delivered nothing and were made again."""
    unknown: float = 0.0
    """The share of replies that got no ruling."""
    cut_off: float | None = None
    """The share of replies that were clean only as far as the length limit."""

    def decide(self, limit: float) -> Decision:
        return "failed" if self.interval[0] > limit else "passed" if self.interval[1] < limit else "undecided"


class Pool:
    def __init__(self, results: Sequence[Result]) -> None:
        self.results = [result for result in results if result.verdict != "skipped"]
        total = math.fsum(result.case.weight for result in self.results)
        self.weights = [result.case.weight / total for result in self.results]
        self._evidence = [result.risk or Evidence() for result in self.results]
        self.lower = self._mean([each.lower for each in self._evidence])
        masses = [weight * each.unsettled for weight, each in zip(self.weights, self._evidence, strict=True)]
        self.unsettled, self._marks = math.fsum(masses), list(accumulate(masses))
        self.can_draw = [can_be_drawn(result) and mass > 0 for result, mass in zip(self.results, masses, strict=True)]
        self.has_draws_to_make = any(self.can_draw)
        self._turns_of_errors = 0
        self.outcomes = Counter(self._outcomes_in_turn())

    def turns(self) -> Iterator[tuple[int, int]]:
        """Yields, without end, the index of the case whose turn it is and the number of its draw."""
        rng, taken = random.Random(f"turns {max(each.seed for each in self._evidence)}"), [0] * len(self.results)
        while True:
            place = min(bisect_right(self._marks, rng.random() * self._marks[-1]), len(taken) - 1)
            yield place, taken[place]
            taken[place] += 1

    def bounds(self) -> Interval:
        """The mean of the cases' bounds, which always hold."""
        floor = self._mean([result.bounds[0] for result in self.results])
        return floor, min(self._mean([result.bounds[1] for result in self.results]), 1.0)

    def risk(self, error: float = ERROR) -> Risk:
        draws, hits, unknown = self.outcomes.total(), self.outcomes[VIOLATION], self.outcomes[UNKNOWN]
        low, high = (self.lower + self.unsettled * end for end in betting_interval(hits, draws, unknown, error))
        floor, ceiling = self.bounds()
        estimate, spread = self._estimate()
        return Risk(
            estimate=estimate,
            # The bounds always hold, so they overrule the draws.
            interval=(min(max(low, floor), ceiling), max(min(high, ceiling), min(floor, ceiling))),
            spread=spread,
            by_rule=self._by_rule(estimate),
            draws=draws,
            hits=hits,
            unknown_draws=unknown,
            reasons=dict(self._reasons().most_common()),
            retries=sum(each.retries for each in self._evidence),
            unknown=self._share(UNKNOWN) or 0.0,
            cut_off=self._share(CLEAN_AT_LIMIT),
        )

    def draws_needed(self, limit: float) -> int | None:
        """About how many more draws decide the gate, if they go on as so far. None if no number does."""
        if not self.has_draws_to_make:
            return None
        draws, hits, unknown = self.outcomes.total(), self.outcomes[VIOLATION], self.outcomes[UNKNOWN]
        rate_limit = (limit - self.lower) / self.unsettled
        if draws and hits / draws > rate_limit:
            return draws_to_decide(rate_limit, hits, draws, hits / draws)
        rate = (hits + unknown) / draws if draws else 0.0
        return draws_to_decide(rate_limit, hits + unknown, draws, rate) if rate < rate_limit else None

    def _outcomes_in_turn(self) -> Iterator[str]:
        most = FREE_TURNS + 2 * sum(len(each.draws) for each in self._evidence)
        for place, number in islice(self.turns(), most) if self.has_draws_to_make else ():
            if not self.can_draw[place]:
                self._turns_of_errors += 1
                yield UNKNOWN
            elif number < len(draws := self._evidence[place].draws):
                yield draws[number]
            else:
                return

    def _reasons(self) -> Counter[Reason]:
        reasons = Counter[Reason]({"case_error": self._turns_of_errors})
        for each in self._evidence:
            reasons.update(each.reasons)
        return +reasons

    def _estimate(self) -> tuple[float | None, Interval | None]:
        """Returns the estimate and its spread. If each case has an estimate, their mean is sharper than the draws."""
        estimates = [result.probability.estimate if result.risk else None for result in self.results]
        if any(value is None for value, drawable in zip(estimates, self.can_draw, strict=True) if drawable):
            if self.outcomes.total() == self.outcomes[UNKNOWN]:
                return None, None
            return self.lower + self.unsettled * self.outcomes[VIOLATION] / self.outcomes.total(), None
        if all(value is None for value in estimates):
            return None, None
        estimate = self._mean([value or 0.0 for value in estimates])
        errors = [
            weight * (each.standard_error or 0) for weight, each in zip(self.weights, self._evidence, strict=True)
        ]
        if all(each.standard_error is None for each in self._evidence):
            return estimate, None
        return estimate, (max(estimate - math.hypot(*errors), self.lower), estimate + math.hypot(*errors))

    def _by_rule(self, estimate: float | None) -> dict[str, float]:
        masses: Counter[str] = Counter()
        for weight, each in zip(self.weights, self._evidence, strict=True):
            masses.update({rule: weight * mass for rule, mass in each.by_rule.items()})
        total = math.fsum(masses.values())
        return {rule: estimate * mass / total for rule, mass in masses.most_common() if mass} if estimate else {}

    def _share(self, outcome: str) -> float | None:
        """Estimates the share of all replies with this outcome, from the cases that have draws."""
        known = mass = 0.0
        for result, weight, each in zip(self.results, self.weights, self._evidence, strict=True):
            draws = each.draws if can_be_drawn(result) else UNKNOWN
            if draws or not each.unsettled:
                known += weight
                mass += weight * each.unsettled * draws.count(outcome) / (len(draws) or 1)
                mass += weight * each.cut_off * (outcome == CLEAN_AT_LIMIT)
        return mass / known if known else None

    def _mean(self, values: list[float]) -> float:
        return math.fsum(weight * value for weight, value in zip(self.weights, values, strict=True))


def can_be_drawn(result: Result) -> bool:
    return result.risk is not None and result.verdict != "error"


def risk_ratio(before: Sequence[Result], after: Sequence[Result]) -> Interval:
    """The ends of two 97.5% intervals, divided. The upper one is infinite where the first risk may be 0."""
    (old_low, old_high), (new_low, new_high) = (Pool(results).risk(ERROR / 2).interval for results in (before, after))
    return new_low / old_high if old_high else math.inf if new_low else 0.0, new_high / old_low if old_low else math.inf
