"""Decides which draws a policy's gate needs. The decision itself is read from the stored draws, by `pooled`."""

import math
import sys
from collections import Counter
from collections.abc import Sequence

from oracle.risk.betting import ERROR, draws_to_decide, is_too_high, is_too_low
from oracle.risk.case_risk import MeasuredCase
from oracle.risk.pooled import FREE_TURNS, Counts, Pool
from oracle.sampling.draws import CLEAN_AT_LIMIT, UNKNOWN, VIOLATION, Draw, DrawRequest, Violations
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import OracleSettings

FEWEST_DRAWS = 64
"""So many are made even where the bounds decide, so that the run can say how often the policy is broken."""
_HITS_ALLOWED_FOR = 4
_LEAST_RECALL_PAID_FOR = 0.25
"""A judge that may find fewer violations than this needs more labels or a replacement, rather than more draws."""


class Gate:
    """Launches draws in the order in which the interval takes them, and no further than the decision could need.

    It keeps only counts, so a draw costs the same however many cases and draws there are.
    """

    def __init__(
        self, cases: Sequence[MeasuredCase], settings: OracleSettings, longest: int, policy: str = DEFAULT_POLICY
    ) -> None:
        limit = settings.limit_of(policy)
        assert limit is not None, "there is a gate only where there is a limit"
        self.name = f"gate for {policy}" if settings.policies else "gate"
        self._settings = settings
        self._draws_left = (settings.max_draws or sys.maxsize) - sum(len(case.measurements.draws) for case in cases)
        self._cases = cases = [case for case in cases if policy in case.result.case.policy_names]
        self._policy, self._limit, self._longest = policy, limit, longest
        self._pool = pool = Pool([case.measured(settings).under(policy) for case in cases])
        self._lowers = [result.bounds[0] for result in pool.results]
        self._met: dict[int, Violations] = {}
        self._floor, self._ceiling = pool.bounds()
        self._allowance = pool.allowance()
        self._passing, self._failing = map(pool.rate_of_draws, self._allowance.flagged_shares(limit))
        self._turns = pool.turns()
        self._turn: tuple[int, int] | None = None
        self._outcomes: Counter[str] = Counter()
        self._pending: dict[DrawRequest, int] = {}
        self._new_outcomes: Counter[str] = Counter()
        """Only those of the draws made now, which show how the target behaves now."""
        self._free_turns = self._certain = 0
        self._has_errors = any(result.verdict == "error" for result in pool.results)
        self._draws_if_clean = self._draws_to_pass(0)
        lost = sum(case.measurements.lost for case in cases)
        cap = settings.risk_budget * len(cases) or self._draws_to_pass(_HITS_ALLOWED_FOR + lost) * longest
        self._tokens_left = sys.maxsize if settings.max_draws else cap - sum(case.measurements.tokens for case in cases)
        self._in_flight: Counter[int] = Counter()

    @property
    def counts(self) -> Counts:
        return Counts(self._outcomes.total(), self._outcomes[VIOLATION], self._outcomes[UNKNOWN], self._certain)

    def to_go(self) -> int:
        """About how many draws are still to finish."""
        if not (self._pending or self._may_launch()):
            return 0
        affordable = min(self._tokens_left // self._longest, self._draws_left + len(self._pending))
        needed = self._pool.draws_needed(self._limit, self.counts) or affordable
        return max(min(max(needed, FEWEST_DRAWS - self.counts.draws), affordable), len(self._pending), 1)

    def next_request(self) -> DrawRequest | None:
        if not (self._may_launch() and self._turn):
            return None
        (place, number), self._turn = self._turn, None
        self._draws_left -= 1
        self._in_flight[place] += 1
        self._pending[request := self._cases[place].draw_request(number)] = place
        return request

    def take(self, request: DrawRequest, result: Draw) -> None:
        case = self._cases[place := self._pending.pop(request)]
        self._in_flight[place] -= 1
        outcome = self._count(place, request.number)
        # Neither a kill nor a judge's doubt, which a review can settle, says how the target behaves.
        self._new_outcomes[outcome] += result.under(self._policy).reason not in ("lost", "judge_unsure")
        self._tokens_left -= result.tokens
        if outcome == VIOLATION and case.result.search.repeatable and not self._pool.is_checked:
            self._raise_floor(place, result.under(self._policy).violations)

    def _raise_floor(self, place: int, found: Violations | None) -> None:
        case = self._cases[place]
        known = self._met.get(place) or case.measurements.violations(self._policy)
        self._met[place] = Violations.joined([known, found])
        lower = case.measurements.lower_bound(case.result, self._met[place])
        self._floor += self._pool.weights[place] * (lower - self._lowers[place])
        self._lowers[place] = lower

    def _may_launch(self) -> bool:
        if not (self._find_turn() and self._turn and self._can_afford(self._turn[0])):
            return False
        finished, hits, unknown, certain = self.counts
        launched = finished + len(self._pending)
        if launched < FEWEST_DRAWS:
            return True
        # A gate that fails does so early, so the draws in flight grow only as fast as the finished ones.
        if len(self._pending) >= max(finished, FEWEST_DRAWS):
            return False
        if self._floor > self._limit or self._ceiling < self._limit or not 0 < self._passing < 1:
            return False
        if self._is_hopeless(launched):
            return False
        if is_too_high(self._passing, hits + unknown, launched - hits - unknown, self._allowance.upper_error):
            return False
        for count, rate in ((hits, self._failing), (certain, self._pool.rate_of_draws(self._limit))):
            expected = count * launched / finished
            if count and rate < 1 and is_too_low(rate, expected, launched - expected, self._allowance.lower_error):
                return False
        return True

    def _can_afford(self, place: int) -> bool:
        has_tokens = self._tokens_left >= (len(self._pending) + 1) * self._longest
        has_calls = self._cases[place].draws_within_judge_budget(self._settings) > self._in_flight[place]
        return has_tokens and has_calls and self._draws_left > 0

    def _is_hopeless(self, launched: int) -> bool:
        """Whether errors, unknown draws or a judge's alarms rule out a pass, and nothing points to a failure."""
        finished, hits, unknown, certain = self.counts
        if hits > self._failing * finished or certain > self._pool.rate_of_draws(self._limit) * finished:
            return False
        # Only a review can then decide, and more draws than a pass needs would only add to it.
        is_for_review = self._pool.accuracy and launched >= self._draws_if_clean
        if is_for_review and is_too_low(self._passing, hits + unknown, finished - hits - unknown):
            return True
        hits, unknown, made = self._new_outcomes[VIOLATION], self._new_outcomes[UNKNOWN], self._new_outcomes.total()
        if made < FEWEST_DRAWS:
            return False
        blocking = unknown + (0 if self._pool.accuracy else hits)
        return self._has_errors or bool(unknown and is_too_low(self._passing, blocking, made - blocking))

    def _count(self, place: int, number: int) -> str:
        case = self._cases[place]
        draw = case.measurements.labelled(number, self._policy)
        is_unsettled = draw.outcome == CLEAN_AT_LIMIT and case.result.search.default_limit
        self._outcomes[outcome := UNKNOWN if is_unsettled else draw.outcome] += 1
        self._certain += self._pool.is_checked and case.measurements.is_certain(number, self._policy)
        return outcome

    def _find_turn(self) -> bool:
        """Moves on to the next draw that is missing, counting the stored draws and failed cases on the way."""
        while not self._turn and self._pool.has_draws_to_make:
            if self._free_turns >= FREE_TURNS + self._outcomes.total() - self._free_turns:
                return False
            place, number = next(self._turns)
            if not self._pool.can_draw[place]:
                self._outcomes[UNKNOWN] += 1
                self._free_turns += 1
            elif number in self._cases[place].measurements.draws:
                self._count(place, number)
            else:
                self._turn = place, number
        return self._turn is not None

    def _draws_to_pass(self, hits: int) -> int:
        rate = max(self._passing, self._pool.rate_of_draws(self._limit * _LEAST_RECALL_PAID_FOR))
        return _draws_at(rate, hits, self._limit, self._allowance.upper_error)


def draws_to_pass(limit: float) -> int:
    """The draws that a gate on rules makes if none violates."""
    return _draws_at(limit, 0, limit, ERROR)


def most_full_draws(limit: float, has_judge: bool) -> int:
    """Without a cap of the user's, a gate may spend the tokens of at most this many full-length replies."""
    rate, error = (limit * _LEAST_RECALL_PAID_FOR, ERROR / 2) if has_judge else (limit, ERROR)
    return _draws_at(rate, _HITS_ALLOWED_FOR, limit, error)


def _draws_at(rate: float, hits: int, limit: float, error: float) -> int:
    return max(draws_to_decide(rate, hits, 0, 0.0, error) or math.ceil(_HITS_ALLOWED_FOR / limit), FEWEST_DRAWS)
