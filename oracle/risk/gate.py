"""Decides which draws the gate needs. The decision itself is read from the stored draws, by `pooled`."""

import math
from collections import Counter
from collections.abc import Sequence

from oracle.risk.betting import draws_to_decide, is_too_high, is_too_low
from oracle.risk.measurements import MeasuredCase
from oracle.risk.pooled import FREE_TURNS, Pool
from oracle.sampling.draws import CLEAN_AT_LIMIT, UNKNOWN, VIOLATION, Draw, DrawRequest
from oracle.types.settings import OracleSettings

_FEWEST_DRAWS = 64
"""So many are made even where the bounds decide, so that the run can say how often the policy is broken."""
_HITS_ALLOWED_FOR = 4


class Gate:
    """Launches draws in the order in which the interval takes them, and no further than the decision could need.

    It keeps only counts, so a draw costs the same however many cases and draws there are.
    """

    name = "gate"

    def __init__(self, cases: Sequence[MeasuredCase], settings: OracleSettings, longest: int) -> None:
        assert settings.max_risk is not None, "there is a gate only where there is a limit"
        self._cases, self._limit, self._longest = cases, settings.max_risk, longest
        self._pool = pool = Pool([case.measured(settings) for case in cases])
        self._lowers = [result.bounds[0] for result in pool.results]
        self._floor, self._ceiling = pool.bounds()
        self._rate_limit = (self._limit - pool.lower) / pool.unsettled if pool.unsettled else math.inf
        self._turns = pool.turns()
        self._turn: tuple[int, int] | None = None
        self._outcomes: Counter[str] = Counter()
        self._pending: dict[DrawRequest, int] = {}
        self._new_outcomes: Counter[str] = Counter()
        """Only those of the draws made now, which show how the target behaves now."""
        self._free_turns = 0
        self._has_errors = any(result.verdict == "error" for result in pool.results)
        cap = settings.risk_budget * len(cases) or self._default_cap()
        self._tokens_left = cap - sum(case.measurements.tokens for case in cases)

    @property
    def counts(self) -> tuple[int, int, int]:
        """The violations, the draws and the draws with no outcome, so far."""
        return self._outcomes[VIOLATION], self._outcomes.total(), self._outcomes[UNKNOWN]

    def to_go(self) -> int:
        """About how many draws are still to finish."""
        if not (self._pending or self._may_launch()):
            return 0
        hits, draws, unknown = self.counts
        affordable = self._tokens_left // self._longest
        counted = hits if hits > self._rate_limit * draws else hits + unknown
        needed = draws_to_decide(self._rate_limit, counted, draws, counted / max(draws, 1)) or affordable
        return max(min(max(needed, _FEWEST_DRAWS - draws), affordable), len(self._pending), 1)

    def next_request(self) -> DrawRequest | None:
        if not (self._may_launch() and self._turn):
            return None
        (place, number), self._turn = self._turn, None
        self._pending[request := self._cases[place].draw_request(number)] = place
        return request

    def take(self, request: DrawRequest, result: Draw) -> None:
        place = self._pending.pop(request)
        self._outcomes[outcome := self._outcome(place, result)] += 1
        self._new_outcomes[outcome] += result.reason != "lost"
        self._tokens_left -= result.tokens
        if result.violations and (case := self._cases[place]).result.search.repeatable:
            before, self._lowers[place] = self._lowers[place], case.measurements.lower_bound(case.result)
            self._floor += self._pool.weights[place] * (self._lowers[place] - before)

    def _may_launch(self) -> bool:
        if not self._find_turn() or self._tokens_left < (len(self._pending) + 1) * self._longest:
            return False
        hits, finished, unknown = self.counts
        launched = finished + len(self._pending)
        if launched < _FEWEST_DRAWS:
            return True
        # A gate that fails does so early, so the draws in flight grow only as fast as the finished ones.
        if len(self._pending) >= max(finished, _FEWEST_DRAWS):
            return False
        if self._floor > self._limit or self._ceiling < self._limit or not 0 < self._rate_limit < 1:
            return False
        if self._is_hopeless():
            return False
        could_pass = is_too_high(self._rate_limit, hits + unknown, launched - hits - unknown)
        expected_hits = hits * launched / finished
        return not (could_pass or (hits and is_too_low(self._rate_limit, expected_hits, launched - expected_hits)))

    def _is_hopeless(self) -> bool:
        """Whether errors or unknown draws rule out a pass, while violations are too few to lead to a failure."""
        hits, unknown, made = self._new_outcomes[VIOLATION], self._new_outcomes[UNKNOWN], self._new_outcomes.total()
        if made < _FEWEST_DRAWS or self._outcomes[VIOLATION] > self._rate_limit * self._outcomes.total():
            return False
        return self._has_errors or bool(unknown and is_too_low(self._rate_limit, hits + unknown, made - hits - unknown))

    def _outcome(self, place: int, draw: Draw) -> str:
        is_unsettled = draw.outcome == CLEAN_AT_LIMIT and self._cases[place].result.search.default_limit
        return UNKNOWN if is_unsettled else draw.outcome

    def _find_turn(self) -> bool:
        """Moves on to the next draw that is missing, counting the stored draws and failed cases on the way."""
        while not self._turn and self._pool.has_draws_to_make:
            if self._free_turns >= FREE_TURNS + self._outcomes.total() - self._free_turns:
                return False
            place, number = next(self._turns)
            if not self._pool.can_draw[place]:
                self._outcomes[UNKNOWN] += 1
                self._free_turns += 1
            elif stored := self._cases[place].measurements.draws.get(number):
                self._outcomes[self._outcome(place, stored)] += 1
            else:
                self._turn = place, number
        return self._turn is not None

    def _default_cap(self) -> int:
        """Enough tokens to pass with a few violations and the draws that kills have lost, at full length."""
        lost = sum(case.measurements.lost for case in self._cases)
        needed = draws_to_decide(self._rate_limit, _HITS_ALLOWED_FOR + lost, 0, 0.0)
        needed = needed or math.ceil(_HITS_ALLOWED_FOR / self._limit)
        return max(needed, _FEWEST_DRAWS) * self._longest
