"""Counts each role's calls, tokens, cost and outcomes, and holds the campaign to its budget."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from amis.config.settings import CampaignBudget
from amis.jobs.campaign.roles import BudgetSpent
from amis.store.records import RoleUsage
from oracle.targets.base import Target
from oracle.targets.recorded import RecordedTarget
from oracle.types.errors import InputError, QuotaError
from oracle.types.transcript import Request, Transcript

_CALLS_BETWEEN_CHECKS = 16


class UsageMeter:
    """Replayed calls count as they did the first time, so a resumed campaign stops where an unbroken one would."""

    def __init__(self, budget: CampaignBudget) -> None:
        self.reserved_for_race = 0.0
        """The share of each limit that the loops must leave unspent."""
        self._budget = budget
        self._replies: dict[str, dict[str, Transcript]] = defaultdict(dict)
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._spent: dict[str, float] = dict.fromkeys(CampaignBudget.model_fields, 0)

    def count(self, role: str, outcome: str) -> None:
        self._outcomes[role][outcome] += 1

    def has(self, role: str, key: str) -> bool:
        return key in self._replies[role]

    def replies(self, role: str) -> Collection[Transcript]:
        return self._replies.get(role, {}).values()

    def charge(self, role: str, key: str, reply: Transcript) -> None:
        self._replies[role][key] = reply
        for name, amount in _cost(reply).items():
            self._spent[name] += amount
        if reply.cost is None and self._budget.money:
            raise InputError(f"campaign.budget.money: the price of the {role} is unknown, so limit the calls instead")

    def left(self, name: str) -> float:
        limit: float = getattr(self._budget, name) or math.inf
        return limit * (1 - self.reserved_for_race) - self._spent[name]

    def calls_allowed(self, wanted: int) -> int:
        """How many calls may be made now. Their tokens and cost are known only later, so those can overshoot."""
        for name in self._spent:
            if self.left(name) <= 0:
                raise self._spent_error(name)
        if self._budget.tokens or self._budget.money:
            wanted = min(wanted, _CALLS_BETWEEN_CHECKS)
        return math.ceil(min(wanted, self.left("calls")))

    def capped_calls_allowed(self, most_tokens: Sequence[int]) -> int:
        """How many of these calls may be made now. Each has a cap on its tokens, so they cannot overshoot."""
        totals = accumulate(most_tokens[: self.calls_allowed(len(most_tokens))])
        if not (count := sum(total <= self.left("tokens") for total in totals)):
            raise self._spent_error("tokens")
        return count

    def affordable_replies(self) -> float:
        """How many more replies the budget can get and label, at their average cost so far."""
        costs = [_cost(reply) for role in ("target", "judge") for reply in self.replies(role)]
        totals = {name: sum(cost[name] for cost in costs) for name in self._spent}
        given = len(self.replies("target"))
        return min((self.left(name) * given / total for name, total in totals.items() if total), default=math.inf)

    def usage(self) -> dict[str, RoleUsage]:
        return {role: self._usage_of(role) for role in sorted({*self._replies, *self._outcomes})}

    def _usage_of(self, role: str) -> RoleUsage:
        replies = self.replies(role)
        return RoleUsage(
            calls=len(replies),
            input_tokens=sum(reply.input_tokens for reply in replies),
            output_tokens=sum(reply.output_tokens for reply in replies),
            cost=None if any(reply.cost is None for reply in replies) else sum(reply.cost or 0 for reply in replies),
            outcomes=dict(self._outcomes[role]),
        )

    def _spent_error(self, name: str) -> BudgetSpent:
        but = f", except the {self.reserved_for_race:.0%} that is kept for the race" if self.reserved_for_race else ""
        return BudgetSpent(f"its budget of {getattr(self._budget, name):g} for {name} is spent{but}")


def _cost(reply: Transcript) -> dict[str, float]:
    return {"calls": 1, "tokens": reply.input_tokens + reply.output_tokens, "money": reply.cost or 0}


class MeteredTarget(Target):
    def __init__(self, role: str, chat: RecordedTarget, meter: UsageMeter) -> None:
        self._role, self._chat, self._meter = role, chat, meter

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        keyed = {self._chat.key(request): request for request in requests}
        new = [key for key in keyed if not self._meter.has(self._role, key)]
        while new:
            count = self._meter.calls_allowed(len(new))
            keys, new = new[:count], new[count:]
            try:
                for index, reply in self._chat.stream([keyed[key] for key in keys]):
                    self._meter.charge(self._role, keys[index], reply)
            except QuotaError:
                self._meter.count(self._role, "quota")
                raise
        return self._chat.stream(requests)  # by now every reply is on record
