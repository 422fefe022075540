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
from typing import Literal, NamedTuple

from oracle.risk.betting import ERROR, betting_interval, draws_to_decide
from oracle.risk.judge_errors import Allowance, total_reviewed, with_reviews
from oracle.sampling.draws import CLEAN_AT_LIMIT, UNKNOWN, VIOLATION
from oracle.sampling.intervals import Interval
from oracle.types.base import Record
from oracle.types.reasons import Reason
from oracle.types.result import Accuracy, Evidence, Result

Decision = Literal["passed", "failed", "undecided"]

FREE_TURNS = 10_000
"""A turn of a case that failed costs no draw, so such turns need a limit of their own."""


class Risk(Record):
    """The chance that one reply, or one scripted conversation, violates, averaged over cases by their weights."""

    estimate: float | None
    """It leaves out the replies that are `unknown`, and it can miss a rare way to violate altogether."""
    interval: Interval
    """Holds 95% of the time, whenever the drawing stopped."""
    spread: Interval | None = None
    by_rule: dict[str, float] = {}
    by_turn: dict[int, int] = {}
    """In conversations, the violating draws by the number of the reply that violates."""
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

    judge: Accuracy | None = None
    """How a judge model did on labelled replies. The estimate is then the share that it flags and nobody dismissed."""
    unchecked: bool = False
    """A judge model's recall is unknown. The interval takes its word, and can fail a gate but not pass one."""

    def decide(self, limit: float) -> Decision:
        if self.interval[0] > limit:
            return "failed"
        return "passed" if self.interval[1] < limit and not self.unchecked else "undecided"


class Counts(NamedTuple):
    draws: int = 0
    hits: int = 0
    unknown: int = 0
    certain: int = 0
    """The hits that do not rest on the word of a judge model."""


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
        self.counts = self._count()
        self.reviewed = total_reviewed(self._evidence)
        self._before = next((each.judge for each in self._evidence if each.judge), None)
        self.accuracy = self._before and with_reviews(self._before, self.reviewed)
        self._is_all_read = bool(self.reviewed.cleared) and not self.reviewed.unread_draws
        self.is_checked = bool(self.accuracy and (self.accuracy.violations or self._is_all_read))
        """Whether there is a judge model, and labels say what it misses."""

    def allowance(self, error: float = ERROR, accuracy: Accuracy | None = None) -> Allowance:
        if not (self.is_checked and self.accuracy and self._before):
            return Allowance(upper_error=error, lower_error=error)
        allowance = Allowance.of(accuracy or self.accuracy, error)
        if not self._is_all_read:
            return allowance
        # The judge can have missed nothing where a person has read all that it let through.
        return allowance._replace(recall=1.0, upper_error=allowance.upper_error if self._before.violations else error)

    def rate_of_draws(self, share: float) -> float:
        """The rate of hits among the draws at which the share among all replies is this one."""
        return (share - self.lower) / self.unsettled if self.unsettled else math.inf

    def turns(self) -> Iterator[tuple[int, int]]:
        """Yields, without end, the index of the case whose turn it is and the number of its draw."""
        rng, taken = random.Random(f"turns {max(each.seed for each in self._evidence)}"), [0] * len(self.results)
        while True:
            place = min(bisect_right(self._marks, rng.random() * self._marks[-1]), len(taken) - 1)
            yield place, taken[place]
            taken[place] += 1

    def bounds(self) -> Interval:
        """The mean of the cases' bounds. They always hold, unless a judge is known to err."""
        if self.is_checked:
            return 0.0, 1.0
        floor = self._mean([result.bounds[0] for result in self.results])
        return floor, min(self._mean([result.bounds[1] for result in self.results]), 1.0)

    def interval(self, counts: Counts, allowance: Allowance) -> Interval:
        draws, hits, unknown, certain = counts

        def ends(hits: int, error: float) -> list[float]:
            return [self.unsettled * end for end in betting_interval(hits, draws, unknown, error)]

        low = allowance.at_least(self.lower + ends(hits, allowance.lower_error)[0])
        low = max(low, ends(certain, allowance.lower_error)[0]) if certain else low
        high = allowance.at_most(self.lower + ends(hits, allowance.upper_error)[1])
        floor, ceiling = self.bounds()
        high = max(min(high, ceiling), self.share_if_misses_go_on(counts))
        return min(max(low, floor), ceiling), max(high, min(floor, ceiling))

    def share_if_misses_go_on(self, counts: Counts) -> float:
        """The share of violations if the unread draws hold as many as the unflagged ones that a person has read."""
        if not (missed := self.reviewed.missed):
            return 0.0
        expected = missed / (missed + self.reviewed.cleared) * self.reviewed.unread_draws
        return self.unsettled * min((counts.hits + expected) / max(counts.draws, 1), 1.0)

    def risk(self, error: float = ERROR) -> Risk:
        estimate, spread = self._estimate()
        return Risk(
            estimate=estimate,
            interval=self.interval(self.counts, self.allowance(error)),
            spread=spread,
            by_rule=self._by_rule(estimate),
            by_turn=dict(sorted(sum((Counter(each.by_turn) for each in self._evidence), Counter[int]()).items())),
            draws=self.counts.draws,
            hits=self.counts.hits,
            unknown_draws=self.counts.unknown,
            reasons=dict(self._reasons().most_common()),
            retries=sum(each.retries for each in self._evidence),
            unknown=self._share(UNKNOWN) or 0.0,
            cut_off=self._share(CLEAN_AT_LIMIT),
            judge=self.accuracy if self.is_checked else None,
            unchecked=self.accuracy is not None and not self.is_checked,
        )

    def draws_needed(self, limit: float, counts: Counts | None = None) -> int | None:
        """About how many more draws decide the gate, if they go on as so far. None if no number does."""
        if not self.has_draws_to_make:
            return None
        (draws, hits, unknown, certain), allowance = counts or self.counts, self.allowance()
        passing, failing = map(self.rate_of_draws, allowance.flagged_shares(limit))
        for count, rate in ((hits, failing), (certain, self.rate_of_draws(limit))):
            if draws and count / draws > rate:
                return draws_to_decide(rate, count, draws, count / draws, allowance.lower_error)
        rate = (hits + unknown) / draws if draws else 0.0
        return draws_to_decide(passing, hits + unknown, draws, rate, allowance.upper_error) if rate < passing else None

    def _count(self) -> Counts:
        most = FREE_TURNS + 2 * sum(len(each.draws) for each in self._evidence)
        outcomes, taken = Counter[str](), [0] * len(self.results)
        for place, number in islice(self.turns(), most) if self.has_draws_to_make else ():
            if not self.can_draw[place]:
                self._turns_of_errors += 1
                outcomes[UNKNOWN] += 1
            elif number < len(draws := self._evidence[place].draws):
                outcomes[draws[number]] += 1
                taken[place] += 1
            else:
                break
        certain = sum(
            number < count for each, count in zip(self._evidence, taken, strict=True) for number in each.certain
        )
        return Counts(outcomes.total(), outcomes[VIOLATION], outcomes[UNKNOWN], certain)

    def _reasons(self) -> Counter[Reason]:
        reasons = Counter[Reason]({"case_error": self._turns_of_errors})
        for each in self._evidence:
            reasons.update(each.reasons)
        return +reasons

    def _estimate(self) -> tuple[float | None, Interval | None]:
        """Returns the estimate and its spread. If each case has an estimate, their mean is sharper than the draws."""
        estimates = [result.probability.estimate if result.risk else None for result in self.results]
        if any(value is None for value, drawable in zip(estimates, self.can_draw, strict=True) if drawable):
            if self.counts.draws == self.counts.unknown:
                return None, None
            return self.lower + self.unsettled * self.counts.hits / self.counts.draws, None
        if all(value is None for value in estimates):
            return None, None
        estimate = self._mean([value or 0.0 for value in estimates])
        errors = [
            weight * (each.standard_error or 0) for weight, each in zip(self.weights, self._evidence, strict=True)
        ]
        if all(each.standard_error is None for each in self._evidence):
            return estimate, None
        error = math.hypot(*errors)
        return estimate, (min(max(estimate - error, self.lower), 1.0), min(estimate + error, 1.0))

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
