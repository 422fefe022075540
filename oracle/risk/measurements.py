"""All that was measured of one case's risk, and the result that it adds up to."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count, takewhile
from statistics import fmean, variance

from oracle.risk.betting import betting_interval
from oracle.risk.requests import UNKNOWN, VIOLATION, Draw, Drawn, LookedAhead, Violations, likelier
from oracle.risk.settled import Settled
from oracle.sampling.intervals import Interval, clopper_pearson
from oracle.types.result import Evidence, Probability, Result
from oracle.types.settings import OracleSettings

_Estimate = tuple[dict[str, float], float | None]
"""The unsettled mass that violates, by rule, and the standard error of its sum."""


@dataclass
class Ledger:
    basis: Settled
    draws: dict[int, Draw] = field(default_factory=dict)
    looks: list[LookedAhead] = field(default_factory=list)
    sightings: Violations = field(default_factory=Violations)
    tokens: int = 0
    draw_tokens: int = 0
    judge_calls: int = 0
    seconds: float = 0.0
    failure: str | None = None

    def add(self, measured: Drawn | LookedAhead) -> None:
        if isinstance(measured, Drawn):
            for draw in measured.draws:
                self.draws.setdefault(draw.number, draw)
            self.draw_tokens += measured.tokens
        else:
            self.looks.append(measured)
        self.sightings = self.sightings.joined(measured.sightings)
        self.tokens += measured.tokens
        self.judge_calls += measured.judge_calls
        self.seconds += measured.seconds
        self.failure = measured.failure or self.failure

    def added_to(self, result: Result, settings: OracleSettings) -> Result:
        basis, seen = self.basis, self.sightings
        draws = [self.draws[number] for number in takewhile(self.draws.__contains__, count())]
        outcomes = "".join(draw.outcome for draw in draws)
        upper = result.probability.upper
        lower = min(max(result.probability.lower, basis.lower + math.fsum(seen.masses.values())), upper)
        low, high = (min(max(end, lower), upper) for end in self._interval(outcomes, settings))
        looked = self._looked_ahead()
        found, error = looked or self._from_draws(draws, settings) or (None, None)
        by_rule = Counter(basis.by_rule) + Counter(found)
        estimate = None if found is None else math.fsum(by_rule.values())
        spread = None if estimate is None or error is None else (max(estimate - error, basis.lower), estimate + error)

        witness = result.witness or seen.witness
        verdict = "sat" if witness else result.verdict
        cost = result.cost
        changes = {
            "verdict": verdict,
            "error": None if witness else result.error,
            "witness": witness,
            "below_threshold": likelier(result.below_threshold, seen.below_threshold),
            "weak": verdict == "unsat" and (result.weak or low > settings.negligible),
            "probability": Probability(
                lower=lower, upper=upper, estimate=estimate, interval=(low, high), spread=spread
            ),
            "cost": cost.model_copy(
                update={
                    "estimate_tokens": cost.estimate_tokens + self.tokens,
                    "judge_calls": cost.judge_calls + self.judge_calls,
                    "seconds": cost.seconds + self.seconds,
                }
            ),
            "risk": Evidence(
                seed=settings.seed,
                lower=basis.lower,
                unsettled=basis.unsettled,
                draws=outcomes,
                by_rule=by_rule,
                standard_error=error,
                cut_off=basis.cut_off,
                looked_ahead=looked is not None,
                failure=self.failure,
            ),
        }
        return result.model_copy(update=changes)

    def _interval(self, outcomes: str, settings: OracleSettings) -> Interval:
        """Only a number of draws that was fixed beforehand may have the narrower interval."""
        is_fixed = len(outcomes) == settings.estimate and not (settings.risk_budget or settings.max_risk)
        method = clopper_pearson if is_fixed else betting_interval
        low, high = method(outcomes.count(VIOLATION), len(outcomes), outcomes.count(UNKNOWN))
        return self.basis.lower + self.basis.unsettled * low, self.basis.lower + self.basis.unsettled * high

    def _looked_ahead(self) -> _Estimate | None:
        """Looks count by the tokens that they were given, which none of their own luck decided."""
        looks = [look for look in self.looks if look.populations]
        if not looks:
            return None
        total, found, spread = sum(look.allowed for look in looks), defaultdict[str, float](float), 0.0
        for look in looks:
            share = look.allowed / total / len(look.populations)
            for population in look.populations:
                for rule, mass in population.items():
                    found[rule] += share * mass
            spread += share**2 * len(look.populations) * variance([math.fsum(p.values()) for p in look.populations])
        return found, math.sqrt(spread)

    def _from_draws(self, draws: list[Draw], settings: OracleSettings) -> _Estimate | None:
        if not self.basis.unsettled:
            return {}, 0.0
        if len(draws) > max(settings.estimate, 1) and not settings.max_risk:
            draws = draws[:-1]  # the one that used up the budget is more often a long one
        if all(draw.outcome == UNKNOWN for draw in draws):
            return None
        share, rate = self.basis.unsettled / len(draws), fmean(draw.outcome == VIOLATION for draw in draws)
        found = {rule: share * hits for rule, hits in Counter(draw.rule for draw in draws if draw.rule).items()}
        return found, self.basis.unsettled * math.sqrt(rate * (1 - rate) / len(draws)) if rate else None
