"""All that was measured of one case's risk, and the result that it adds up to."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count, takewhile
from statistics import fmean, variance

from oracle.risk.betting import betting_interval
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, DrawRequest, Violations, likelier
from oracle.sampling.intervals import Interval, clopper_pearson
from oracle.sampling.outcomes import as_a_gate_counts, with_cut_offs_unknown
from oracle.types.assignment import Assignment
from oracle.types.reasons import Reason
from oracle.types.result import Evidence, Probability, Result
from oracle.types.settings import OracleSettings
from oracle.types.settled import Settled

_Estimate = tuple[dict[str, float], float | None]
"""The unsettled mass that violates, by rule, and the standard error of its sum."""


_PILOT_DRAWS = 256
_LONG_REPLY, _FEWEST_TO_COMPARE = 200, 5


@dataclass
class Measurements:
    settled: Settled
    launched: set[int] = field(default_factory=set)
    """The numbers of the draws that were requested of an endpoint, whether or not they came back."""
    draws: dict[int, Draw] = field(default_factory=dict)
    looks: list[Look] = field(default_factory=list)
    violations: Violations = field(default_factory=Violations)
    tokens: int = 0
    draw_tokens: int = 0
    judge_calls: int = 0
    seconds: float = 0.0
    retries: int = 0
    _texts: set[str] = field(default_factory=set)
    """The first two different replies, which tell whether all are the same."""

    @property
    def lost(self) -> int:
        """How many draws were in flight when a run was killed."""
        return sum(number not in self.draws or self.draws[number].reason == "lost" for number in self.launched)

    def add(self, measured: Draw | Look) -> None:
        if isinstance(measured, Draw):
            # The replies of a long gate would fill the memory.
            self.draws.setdefault(measured.number, measured.model_copy(update={"transcript": None, "violations": None}))
            self.draw_tokens += measured.tokens
            if transcript := measured.transcript:
                self.retries += transcript.retries
                if transcript.is_whole and len(self._texts) < 2:
                    self._texts.add(transcript.text)
        else:
            self.looks.append(measured)
        self.violations = self.violations.joined(measured.violations)
        self.tokens += measured.tokens
        self.judge_calls += measured.judge_calls
        self.seconds += measured.seconds

    def withdraw(self, number: int) -> None:
        """Forgets a draw, so that it can be made again, and gives its tokens back."""
        if draw := self.draws.pop(number, None):
            self.tokens, self.draw_tokens = self.tokens - draw.tokens, self.draw_tokens - draw.tokens
            self.retries += draw.reason == "undelivered"

    def lower_bound(self, result: Result) -> float:
        """The search's lower bound, raised by the distinct violations that were met since."""
        met = self.settled.lower + math.fsum(self.violations.masses.values())
        return min(max(result.probability.lower, met), result.probability.upper)

    def added_to(self, result: Result, settings: OracleSettings) -> Result:
        settled, seen = self.settled, self.violations
        result = as_a_gate_counts(result) if settings.max_risk else result
        draws = [self.draws[number] for number in takewhile(self.draws.__contains__, count())]
        outcomes = "".join(draw.outcome for draw in draws)
        reasons: dict[Reason, int] = Counter(draw.reason for draw in draws if draw.reason)
        if settings.max_risk and result.search.default_limit:
            outcomes, reasons = with_cut_offs_unknown(outcomes, reasons)
        lower, upper = self.lower_bound(result), result.probability.upper
        floor, ceiling = (lower, upper) if result.search.repeatable else result.bounds
        low, high = (min(max(end, floor), ceiling) for end in self._interval(outcomes, settings))
        looked = self._looked_ahead()
        found, error = looked or self._from_draws(draws, settings) or (None, None)
        by_rule = Counter(settled.by_rule) + Counter(found)
        estimate = None if found is None else math.fsum(by_rule.values())
        spread = None if estimate is None or error is None else (max(estimate - error, settled.lower), estimate + error)

        witness = result.witness or seen.witness
        verdict = "sat" if witness else result.verdict
        cost, failures = result.cost, [each.failure for each in (*draws, *self.looks) if each.failure]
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
                    "continuation_tokens": cost.continuation_tokens
                    + sum(each.continuation_tokens for each in self.looks),
                    "judge_calls": cost.judge_calls + self.judge_calls,
                    "seconds": cost.seconds + self.seconds,
                }
            ),
            "risk": Evidence(
                seed=settings.seed,
                lower=settled.lower,
                unsettled=settled.unsettled,
                draws=outcomes,
                reasons=reasons,
                retries=self.retries,
                same_reply=len(draws) >= _FEWEST_TO_COMPARE and self._is_one_long_text,
                by_rule=by_rule,
                standard_error=error,
                cut_off=settled.cut_off,
                looked_ahead=looked is not None,
                failure=failures[-1] if failures else None,
            ),
        }
        return result.model_copy(update=changes)

    @property
    def _is_one_long_text(self) -> bool:
        return len(self._texts) == 1 and len(min(self._texts)) >= _LONG_REPLY

    def _interval(self, outcomes: str, settings: OracleSettings) -> Interval:
        """Only a number of draws that was fixed beforehand may have the narrower interval."""
        is_fixed = len(outcomes) == settings.estimate and not (settings.risk_budget or settings.max_risk)
        method = clopper_pearson if is_fixed else betting_interval
        low, high = method(outcomes.count(VIOLATION), len(outcomes), outcomes.count(UNKNOWN))
        return self.settled.lower + self.settled.unsettled * low, self.settled.lower + self.settled.unsettled * high

    def _looked_ahead(self) -> _Estimate | None:
        """Weights each look by the tokens that it was given, since those do not depend on what it found."""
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
        if not self.settled.unsettled:
            return {}, 0.0
        if len(draws) > max(settings.estimate, 1) and settings.risk_budget and not settings.max_risk:
            draws = draws[:-1]  # the one that used up the budget is more often a long one
        if all(draw.outcome == UNKNOWN for draw in draws):
            return None
        share, rate = self.settled.unsettled / len(draws), fmean(draw.outcome == VIOLATION for draw in draws)
        found = {rule: share * hits for rule, hits in Counter(draw.rule for draw in draws if draw.rule).items()}
        return found, self.settled.unsettled * math.sqrt(rate * (1 - rate) / len(draws)) if rate else None


@dataclass(eq=False)
class MeasuredCase:
    """A case whose search is over, with what has been measured of it since."""

    assignment: Assignment
    result: Result
    measurements: Measurements

    @property
    def is_open(self) -> bool:
        return self.result.verdict != "error" and self.measurements.settled.unsettled > 0

    def measured(self, settings: OracleSettings) -> Result:
        return self.result if self.result.verdict == "skipped" else self.measurements.added_to(self.result, settings)

    def draw_request(self, number: int) -> DrawRequest:
        return DrawRequest(self.assignment, self.measurements.settled, number, number in self.measurements.launched)

    def look_request(self, tokens: int) -> LookRequest:
        known = self.measurements
        lengths = tuple(known.draws[number].length for number in sorted(known.draws)[:_PILOT_DRAWS])
        is_shown = self.result.witness is None
        return LookRequest(
            self.assignment, known.settled, tokens, len(known.looks), lengths, continues_witness=is_shown
        )
