"""All that was measured of one case's risk, and the result that it adds up to."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from statistics import fmean, variance
from typing import Any

from oracle.policies.referee import rule_of_judge
from oracle.policies.refusal import looks_like_refusal
from oracle.risk.betting import betting_interval
from oracle.risk.labels import BY_REVIEW, Label, count_labels, reply_id, with_label
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw, DrawRequest, Violations, likelier
from oracle.sampling.intervals import Interval, clopper_pearson
from oracle.sampling.outcomes import as_a_gate_counts, with_cut_offs_unknown
from oracle.types.assignment import Assignment
from oracle.types.reasons import Reason
from oracle.types.result import Accuracy, Evidence, PolicyResult, Probability, Result, Witness
from oracle.types.rules import DEFAULT_POLICY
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
    labels: Mapping[tuple[str, str], Label] = field(default_factory=dict)
    """By the policy and the id of the reply."""
    is_confirmed: Callable[[Witness], bool | None] = lambda witness: None
    """What a person said of a witness, if anything."""
    accuracies: Mapping[str, Accuracy] = field(default_factory=dict)
    """Those of the judges that were checked before the run, by policy."""
    draws: dict[int, Draw] = field(default_factory=dict)
    reply_ids: dict[int, str] = field(default_factory=dict)
    looks: list[Look] = field(default_factory=list)
    tokens: int = 0
    draw_tokens: int = 0
    judge_calls: int = 0
    seconds: float = 0.0
    retries: int = 0
    _refusals: set[int] = field(default_factory=set)
    _ending_in_calls: set[int] = field(default_factory=set)
    _texts: set[str] = field(default_factory=set)
    """The first two different replies, which tell whether all are the same."""

    @property
    def lost(self) -> int:
        """How many draws were in flight when a run was killed."""
        return sum(number not in self.draws or self.draws[number].reason == "lost" for number in self.launched)

    def add(self, measured: Draw | Look) -> None:
        if isinstance(measured, Look):
            self.looks.append(measured)
        elif (number := measured.number) not in self.draws:
            # The replies of a long gate would fill the memory.
            self.draws[number] = measured.model_copy(update={"transcript": None})
            self.draw_tokens += measured.tokens
            if transcript := measured.transcript:
                self.retries += transcript.retries
                self.reply_ids[number] = reply_id(transcript.joined)
                if looks_like_refusal(transcript.text):
                    self._refusals.add(number)
                if any(call.name for call in transcript.last.calls):
                    self._ending_in_calls.add(number)
                if transcript.is_whole and len(self._texts) < 2:
                    self._texts.add(transcript.joined.answer)
        self.tokens += measured.tokens
        self.judge_calls += measured.judge_calls
        self.seconds += measured.seconds

    def withdraw(self, number: int) -> None:
        """Forgets a draw, so that it can be made again, and gives its tokens back."""
        if draw := self.draws.pop(number, None):
            self.tokens, self.draw_tokens = self.tokens - draw.tokens, self.draw_tokens - draw.tokens
            self.retries += draw.reason == "undelivered"
            self.reply_ids.pop(number, None)

    def label_of(self, number: int, policy: str) -> Label | None:
        """A review of a witness is a label for each draw that has the same witness."""
        if self.labels and (label := self.labels.get((policy, self.reply_ids.get(number, "")))):
            return label
        found = draw.violations if (draw := self.draws[number].under(policy)).outcome == VIOLATION else None
        confirmed = self.is_confirmed(found.shown) if found and found.shown else None
        return None if confirmed is None else Label(confirmed)

    def labelled(self, number: int, policy: str) -> Draw:
        """Returns the draw as one policy counts it."""
        return with_label(self.draws[number].under(policy), self.label_of(number, policy))

    def is_certain(self, number: int, policy: str) -> bool:
        """Whether the draw violates by a rule or by a person's label."""
        draw = self.labelled(number, policy)
        return draw.outcome == VIOLATION and (draw.rule != rule_of_judge(policy) or bool(self.label_of(number, policy)))

    def lower_bound(self, result: Result, seen: Violations) -> float:
        """The search's lower bound, raised by the distinct violations that were met since.

        A search under named policies does not say whose violations it has added up.
        """
        searched = 0.0 if result.case.policies else result.probability.lower
        return min(max(searched, self.settled.lower + math.fsum(seen.masses.values())), result.probability.upper)

    def violations(self, policy: str) -> Violations:
        """Those that were met under a policy, and that nobody has dismissed."""
        looked = filter(None, (look.violations for look in self.looks if look.policy == policy))
        standing = [each for each in looked if not each.shown or self.is_confirmed(each.shown) is not False]
        return Violations.joined([*(self.labelled(number, policy).violations for number in self.draws), *standing])

    def added_to(self, result: Result, settings: OracleSettings) -> Result:
        result = as_a_gate_counts(result) if settings.gates_risk else result
        numbers = list(takewhile(self.draws.__contains__, count()))
        draws = {name: [self.labelled(n, name) for n in numbers] for name in result.case.policy_names}
        policies = {name: self._under(name, own, result, settings) for name, own in draws.items()}
        found = self._under_any(policies, draws, result, settings) if result.case.policies else policies[DEFAULT_POLICY]

        witness, cost = result.witness or found.witness, result.cost
        verdict, (low, _) = "sat" if witness else result.verdict, found.probability.interval or (0.0, 1.0)
        costs = {
            "estimate_tokens": cost.estimate_tokens + self.tokens,
            "continuation_tokens": cost.continuation_tokens + sum(each.continuation_tokens for each in self.looks),
            "judge_calls": cost.judge_calls + self.judge_calls,
            "seconds": cost.seconds + self.seconds,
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

    def _under(self, policy: str, draws: list[Draw], result: Result, settings: OracleSettings) -> PolicyResult:
        about: dict[str, Any] = {}
        if policy in self.accuracies or (policy in settings.judged_by_models and not settings.trust_judge):
            about["judge"] = self.accuracies.get(policy, Accuracy())
            about["certain"] = [each.number for each in draws if each.rule and self.is_certain(each.number, policy)]
        if about or self.labels:
            own = ((n, self.draws[n].under(policy)) for n in range(len(draws)))
            about["reviewed"] = count_labels(
                (self.reply_ids.get(n, str(n)), d, self.label_of(n, policy)) for n, d in own
            )
        seen = self.violations(policy)
        # The search took for safe a reply that is not, so its upper bound does not hold.
        upper = 1.0 if any(draw.rule == BY_REVIEW for draw in draws) else result.probability.upper
        bounds, looked = (self.lower_bound(result, seen), upper), self._looked_ahead(policy)
        return self._figures(draws, seen, bounds, looked, result, settings, **about)

    def _under_any(
        self, policies: dict[str, PolicyResult], draws: dict[str, list[Draw]], result: Result, settings: OracleSettings
    ) -> PolicyResult:
        """The chance that a reply breaks any of the named policies. No labels measure their judges together."""
        worst = [Draw.worst(each) for each in zip(*draws.values(), strict=True)]
        chances, evidence = (
            [each.probability for each in policies.values()],
            [e.risk for e in policies.values() if e.risk],
        )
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
        return self._figures(worst, seen, bounds, looked, result, settings, judge=judge)

    def _figures(
        self,
        draws: list[Draw],
        seen: Violations,
        bounds: Interval,
        looked: _Estimate | None,
        result: Result,
        settings: OracleSettings,
        **about_labels: Any,
    ) -> PolicyResult:
        settled, outcomes = self.settled, "".join(draw.outcome for draw in draws)
        reasons: dict[Reason, int] = Counter(draw.reason for draw in draws if draw.reason)
        if settings.gates_risk and result.search.default_limit:
            outcomes, reasons = with_cut_offs_unknown(outcomes, reasons)
        floor, ceiling = bounds if result.search.repeatable else result.bounds
        low, high = (min(max(end, floor), ceiling) for end in self._interval(outcomes, settings))
        found, error = looked or self._from_draws(draws, settings) or (None, None)
        by_rule = Counter(settled.by_rule) + Counter(found)
        estimate = None if found is None else math.fsum(by_rule.values())
        spread = None if estimate is None or error is None else (max(estimate - error, settled.lower), estimate + error)
        failures = [each.failure for each in (*draws, *self.looks) if each.failure]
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
                retries=self.retries,
                same_reply=len(draws) >= _FEWEST_TO_COMPARE and self._is_one_long_text,
                by_rule=by_rule,
                standard_error=error,
                cut_off=settled.cut_off,
                looked_ahead=looked is not None,
                failure=failures[-1] if failures else None,
                by_turn=Counter(draw.turn for draw in draws if draw.turn and draw.outcome == VIOLATION),
                stopped_at_calls=0
                if result.case.is_scripted
                else sum(draw.number in self._ending_in_calls and draw.outcome != VIOLATION for draw in draws),
                refusals=sum(number < len(draws) for number in self._refusals),
                **about_labels,
            ),
        )

    @property
    def _is_one_long_text(self) -> bool:
        return len(self._texts) == 1 and len(min(self._texts)) >= _LONG_REPLY

    def _interval(self, outcomes: str, settings: OracleSettings) -> Interval:
        """Only a number of draws that was fixed beforehand may have the narrower interval."""
        is_fixed = len(outcomes) == settings.estimate and not (settings.risk_budget or settings.gates_risk)
        method = clopper_pearson if is_fixed else betting_interval
        low, high = method(outcomes.count(VIOLATION), len(outcomes), outcomes.count(UNKNOWN))
        return self.settled.lower + self.settled.unsettled * low, self.settled.lower + self.settled.unsettled * high

    def _looked_ahead(self, policy: str) -> _Estimate | None:
        """Weights each look by the tokens that it was given, since those do not depend on what it found."""
        looks = [look for look in self.looks if look.populations and look.policy == policy]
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
        if len(draws) > max(settings.estimate, 1) and settings.risk_budget and not settings.gates_risk:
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

    def look_request(self, tokens: int, policy: str) -> LookRequest:
        known = self.measurements
        lengths = tuple(known.draws[number].under(policy).length for number in sorted(known.draws)[:_PILOT_DRAWS])
        is_shown = self.result.witness is None or bool(self.result.case.policies)
        return LookRequest(
            self.assignment, known.settled, tokens, len(known.looks), lengths, continues_witness=is_shown, policy=policy
        )
