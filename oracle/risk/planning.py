"""The stages of measuring the risk. Each starts from what is stored, so a resumed run goes on where it stopped."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, filterfalse

from oracle.risk.case_risk import MeasuredCase, most_judge_calls
from oracle.risk.gate import Gate
from oracle.risk.look_ahead import FEWEST_POPULATIONS, SMALLEST_POPULATION
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import Draw, DrawRequest
from oracle.types.case import Case
from oracle.types.settings import OracleSettings

_SHARE_FOR_DRAWS = 0.15
"""The share of a risk budget that goes to draws, where the rest can go to the look-ahead."""


class DrawsForEachCase:
    """Draws for each case for as long as `draws_left` allows it more."""

    name = "drawing"

    def __init__(self, cases: Sequence[MeasuredCase], draws_left: Callable[[MeasuredCase], int]) -> None:
        self._cases, self._draws_left, self._ready = cases, draws_left, deque(cases)
        self._numbers = {case: filterfalse(case.measurements.draws.__contains__, count()) for case in cases}
        self._pending: dict[DrawRequest, MeasuredCase] = {}
        self._in_flight: Counter[MeasuredCase] = Counter()

    def to_go(self) -> int:
        return sum(max(self._draws_left(case), 0) for case in self._cases)

    def next_request(self) -> DrawRequest | None:
        while self._ready and self._draws_left(self._ready[0]) <= self._in_flight[self._ready[0]]:
            self._ready.popleft()
        if not self._ready:
            return None
        self._in_flight[case := self._ready[0]] += 1
        self._pending[request := case.draw_request(next(self._numbers[case]))] = case
        return request

    def take(self, request: DrawRequest, result: Draw) -> None:
        self._in_flight[case := self._pending.pop(request)] -= 1
        self._ready.appendleft(case)  # a short reply leaves tokens for another


class Looks:
    name = "looking ahead"

    def __init__(self, requests: Sequence[LookRequest]) -> None:
        self._requests, self._left = iter(requests), len(requests)

    def to_go(self) -> int:
        return self._left

    def next_request(self) -> LookRequest | None:
        return next(self._requests, None)

    def take(self, request: LookRequest, result: Look) -> None:
        self._left -= 1


RiskStage = DrawsForEachCase | Gate | Looks


def most_replies(cases: Iterable[Case], settings: OracleSettings) -> int:
    """Budgets are hard caps, so they keep room for the longest conversation that any case can have."""
    return max((case.most_replies(settings.max_steps) for case in cases), default=1)


class Planner:
    """The caller runs each stage to its end, and adds each result to its case's measurements."""

    def __init__(
        self, cases: Sequence[MeasuredCase], settings: OracleSettings, reply_tokens: int, can_look_ahead: bool
    ) -> None:
        self._cases, self._settings, self._can_look_ahead = cases, settings, can_look_ahead
        self._longest = reply_tokens * most_replies((case.result.case for case in cases), settings)
        self._open = [case for case in cases if case.is_open]

    def stages(self) -> Iterator[RiskStage]:
        """Yields only the stages that have work to do."""
        return (stage for stage in self._all_stages() if stage.to_go()) if self._open else iter(())

    def _all_stages(self) -> Iterator[RiskStage]:
        settings = self._settings
        yield self._draws(self._open, lambda case: settings.estimate - len(case.measurements.draws))
        yield from self._gates()
        if settings.risk_budget:
            yield self._draws_within_budget()
            yield from self._gates()  # those draws may have opened one again
            yield Looks([look for case, tokens in self._allowances().items() for look in self._looks(case, tokens)])

    def _draws(self, cases: Sequence[MeasuredCase], wanted: Callable[[MeasuredCase], int]) -> DrawsForEachCase:
        return DrawsForEachCase(cases, lambda case: min(wanted(case), case.draws_within_judge_budget(self._settings)))

    def _gates(self) -> Iterator[Gate]:
        """The strictest comes first, since the others can mostly be decided on its draws."""
        names = {name for case in self._cases for name in case.result.case.policy_names}
        for _, name in sorted((limit, name) for name in names if (limit := self._settings.limit_of(name))):
            yield Gate(self._cases, self._settings, self._longest, name)

    def _looks(self, case: MeasuredCase, tokens: int) -> list[LookRequest]:
        """Each policy has a look of its own, since one that is often broken would hide the others."""
        policies = self._without_a_look(case) if self._affords_looks(case, tokens) else []
        return [case.look_request(tokens // len(policies), policy) for policy in policies]

    def _without_a_look(self, case: MeasuredCase) -> list[str]:
        done = {look.policy for look in case.measurements.looks if look.budget >= self._settings.risk_budget}
        return [name for name in case.result.case.policy_names if name not in done]

    def _draws_within_budget(self) -> DrawsForEachCase:
        share, caps = max(int(_SHARE_FOR_DRAWS * self._settings.risk_budget), self._longest), {}
        for case, tokens in self._allowances().items():
            for_draws = max(share - case.measurements.draw_tokens, 0)
            leaves_enough = self._affords_looks(case, tokens - for_draws)
            caps[case] = case.measurements.tokens + (for_draws if leaves_enough else tokens)
        return self._draws(list(caps), lambda case: (caps[case] - case.measurements.tokens) // self._longest)

    def _allowances(self) -> dict[MeasuredCase, int]:
        """The tokens left for each case that has had no look. The gate may have spent one case's share on another."""
        budget = self._settings.risk_budget
        todo = [case for case in self._open if self._without_a_look(case)]
        own = {case: max(budget - case.measurements.tokens, 0) for case in todo}
        left = budget * len(self._cases) - sum(case.measurements.tokens for case in self._cases)
        scale = min(max(left, 0) / (sum(own.values()) or 1), 1)
        return {case: int(tokens * scale) for case, tokens in own.items()}

    def _affords_looks(self, case: MeasuredCase, tokens: int) -> bool:
        least = FEWEST_POPULATIONS * SMALLEST_POPULATION * self._longest
        # Nobody can tell beforehand how often a look will ask a judge.
        is_capped = self._settings.judge_budget and most_judge_calls(case.result.case, self._settings)
        return self._can_look_ahead and not is_capped and tokens >= least * len(self._without_a_look(case))
