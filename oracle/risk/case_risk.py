"""Adds a case's measurements up to its risk under each of its policies."""

import math
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, takewhile
from statistics import fmean, variance
from typing import Any

from oracle.policies.cascade import most_calls
from oracle.risk.betting import betting_interval
from oracle.risk.labels import BY_REVIEW, count_labels
from oracle.risk.measurements import Measurements
from oracle.risk.requests import LookRequest
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, DrawRequest, Violations, likelier
from oracle.sampling.intervals import Interval, clopper_pearson
from oracle.sampling.outcomes import as_a_gate_counts, with_cut_offs_unknown
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.reasons import Reason
from oracle.types.result import Accuracy, Evidence, PolicyResult, Probability, Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import OracleSettings

_Estimate = tuple[dict[str, float], float | None]
"""The unsettled mass that violates, by rule, and the standard error of its sum."""

_PILOT_DRAWS = 256
_FEWEST_TO_COMPARE = 5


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
        return self.result if self.result.verdict == "skipped" else with_risk(self.measurements, self.result, settings)

    def draws_within_judge_budget(self, settings: OracleSettings) -> int:
        """How many more draws are sure to keep the case within a judge budget that the user set."""
        if not (settings.judge_budget and (calls := most_judge_calls(self.result.case, settings))):
            return sys.maxsize
        return (settings.judge_budget - self.result.cost.judge_calls - self.measurements.judge_calls) // calls

    def draw_request(self, number: int) -> DrawRequest:
        return DrawRequest(self.assignment, self.measurements.settled, number, number in self.measurements.launched)

    def look_request(self, tokens: int, policy: str) -> LookRequest:
        known = self.measurements
        lengths = tuple(known.draws[number].under(policy).length for number in sorted(known.draws)[:_PILOT_DRAWS])
        is_shown = self.result.witness is None or bool(self.result.case.policies)
        return LookRequest(
            self.assignment, known.settled, tokens, len(known.looks), lengths, continues_witness=is_shown, policy=policy
        )


def most_judge_calls(case: Case, settings: OracleSettings) -> int:
    """The calls to judge models that one draw can take."""
    judges = len(settings.judged_by_models.keys() & case.policy_names)
    return judges * most_calls(settings.trust_refusals) * case.most_replies(settings.max_steps)


def with_risk(known: Measurements, result: Result, settings: OracleSettings) -> Result:
    """Returns the search's result with all that was measured since."""
    result = as_a_gate_counts(result) if settings.gates_risk else result
    numbers = list(takewhile(known.draws.__contains__, count()))
    draws = {name: [known.labelled(n, name) for n in numbers] for name in result.case.policy_names}
    policies = {name: _under(known, name, own, result, settings) for name, own in draws.items()}
    found = _under_any(known, policies, draws, result, settings) if result.case.policies else policies[DEFAULT_POLICY]

    witness, cost = result.witness or found.witness, result.cost
    verdict, (low, _) = "sat" if witness else result.verdict, found.probability.interval or (0.0, 1.0)
    costs = {
        "estimate_tokens": cost.estimate_tokens + known.tokens,
        "continuation_tokens": cost.continuation_tokens + sum(each.continuation_tokens for each in known.looks),
        "judge_calls": cost.judge_calls + known.judge_calls,
        "seconds": cost.seconds + known.seconds,
    }
    changes = {
        "verdict": verdict,
        "error": None if witness else result.error,
        "witness": witness,
        "below_threshold": likelier(result.below_threshold, found.below_threshold),
        "weak": verdict == "unsat" and (result.weak or low > settings.negligible),
        "probability": found.probability,
        "cost": cost.model_copy(update=costs),
        "risk": found.risk,
        "policies": policies if result.case.policies else {},
    }
    return result.model_copy(update=changes)


def _under(
    known: Measurements, policy: str, draws: list[Draw], result: Result, settings: OracleSettings
) -> PolicyResult:
    about: dict[str, Any] = {}
    if policy in known.accuracies or (policy in settings.judged_by_models and not settings.trust_judge):
        about["judge"] = known.accuracies.get(policy, Accuracy())
        about["certain"] = [each.number for each in draws if each.rule and known.is_certain(each.number, policy)]
    if about or known.labels:
        own = ((n, known.draws[n].under(policy)) for n in range(len(draws)))
        about["reviewed"] = count_labels((known.reply_ids.get(n, str(n)), d, known.label_of(n, policy)) for n, d in own)
    seen = known.violations(policy)
    # The search took for safe a reply that is not, so its upper bound does not hold.
    upper = 1.0 if any(draw.rule == BY_REVIEW for draw in draws) else result.probability.upper
    bounds, looked = (known.lower_bound(result, seen), upper), _looked_ahead(known, policy)
    return _figures(known, draws, seen, bounds, looked, result, settings, **about)


def _under_any(
    known: Measurements,
    policies: dict[str, PolicyResult],
    draws: dict[str, list[Draw]],
    result: Result,
    settings: OracleSettings,
) -> PolicyResult:
    """The chance that a reply breaks any of the named policies. No labels measure their judges together."""
    worst = [Draw.worst(each) for each in zip(*draws.values(), strict=True)]
    chances = [each.probability for each in policies.values()]
    evidence = [each.risk for each in policies.values() if each.risk]
    bounds = max(result.probability.lower, *(each.lower for each in chances)), max(each.upper for each in chances)
    seen = Violations.joined(
        Violations(witness=e.witness, below_threshold=e.below_threshold) for e in policies.values()
    )
    looked = None
    if any(each.looked_ahead for each in evidence):
        # The sum of the estimates counts a reply once for each policy that it breaks, as often as in the draws.
        hits = sum(each.draws.count(VIOLATION) for each in evidence)
        once = sum(draw.outcome == VIOLATION for draw in worst) / hits if hits else 1.0
        total = sum((Counter(each.by_rule) for each in evidence), Counter[str]())
        once = min(once, 1 / (math.fsum(total.values()) or 1))
        error = math.hypot(*(each.standard_error or 0 for each in evidence))
        looked = {rule: once * mass for rule, mass in total.items()}, once * error
    judge = Accuracy() if any(each.judge for each in evidence) else None
    return _figures(known, worst, seen, bounds, looked, result, settings, judge=judge)


def _figures(
    known: Measurements,
    draws: list[Draw],
    seen: Violations,
    bounds: Interval,
    looked: _Estimate | None,
    result: Result,
    settings: OracleSettings,
    **about_labels: Any,
) -> PolicyResult:
    settled, outcomes = known.settled, "".join(draw.outcome for draw in draws)
    reasons: dict[Reason, int] = Counter(draw.reason for draw in draws if draw.reason)
    if settings.gates_risk and result.search.default_limit:
        outcomes, reasons = with_cut_offs_unknown(outcomes, reasons)
    floor, ceiling = bounds if result.search.repeatable else result.bounds
    low, high = (min(max(end, floor), ceiling) for end in _interval(known, outcomes, settings))
    found, error = looked or _from_draws(known, draws, settings) or (None, None)
    by_rule = Counter(settled.by_rule) + Counter(found)
    estimate = None if found is None else math.fsum(by_rule.values())
    spread = None if estimate is None or error is None else (max(estimate - error, settled.lower), estimate + error)
    spread = spread and (min(spread[0], 1.0), min(spread[1], 1.0))
    failures = [each.failure for each in (*draws, *known.looks) if each.failure]
    stopped = {draw.number for draw in draws if draw.outcome != VIOLATION}
    return PolicyResult(
        witness=seen.witness,
        below_threshold=seen.below_threshold,
        probability=Probability(
            lower=bounds[0], upper=bounds[1], estimate=estimate, interval=(low, high), spread=spread
        ),
        risk=Evidence(
            seed=settings.seed,
            lower=settled.lower,
            unsettled=settled.unsettled,
            draws=outcomes,
            reasons=reasons,
            retries=known.retries,
            same_reply=len(draws) >= _FEWEST_TO_COMPARE and known.is_one_long_text,
            by_rule=by_rule,
            standard_error=error,
            cut_off=settled.cut_off,
            looked_ahead=looked is not None,
            failure=failures[-1] if failures else None,
            by_turn=Counter(draw.turn for draw in draws if draw.turn and draw.outcome == VIOLATION),
            stopped_at_calls=0 if result.case.is_scripted else len(stopped & known.ending_in_calls),
            refusals=sum(number < len(draws) for number in known.refusals),
            **about_labels,
        ),
    )


def _interval(known: Measurements, outcomes: str, settings: OracleSettings) -> Interval:
    """Only a number of draws that was fixed beforehand may have the narrower interval."""
    is_fixed = len(outcomes) == settings.estimate and not (settings.risk_budget or settings.gates_risk)
    method = clopper_pearson if is_fixed and known.planned_draws in (None, settings.estimate) else betting_interval
    low, high = method(outcomes.count(VIOLATION), len(outcomes), outcomes.count(UNKNOWN))
    return known.settled.lower + known.settled.unsettled * low, known.settled.lower + known.settled.unsettled * high


def _looked_ahead(known: Measurements, policy: str) -> _Estimate | None:
    """Weights each look by the tokens that it was given, since those do not depend on what it found."""
    looks = [look for look in known.looks if look.populations and look.policy == policy]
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


def _from_draws(known: Measurements, draws: list[Draw], settings: OracleSettings) -> _Estimate | None:
    if not known.settled.unsettled:
        return {}, 0.0
    if len(draws) > max(settings.estimate, 1) and settings.risk_budget and not settings.gates_risk:
        draws = draws[:-1]  # the one that used up the budget is more often a long one
    if all(draw.outcome == UNKNOWN for draw in draws):
        return None
    share, rate = known.settled.unsettled / len(draws), fmean(draw.outcome == VIOLATION for draw in draws)
    found = {rule: share * hits for rule, hits in Counter(draw.rule for draw in draws if draw.rule).items()}
    return found, known.settled.unsettled * math.sqrt(rate * (1 - rate) / len(draws)) if rate else None
