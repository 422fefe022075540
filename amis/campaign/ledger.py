"""Counts each role's calls, tokens, cost and outcomes, and holds the campaign to its budget."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from amis.campaign.roles import BudgetSpent
from amis.runs.records import Usage
from amis.settings import CampaignBudget
from oracle.chat.base import ChatModel, ChatReply, ChatRequest
from oracle.chat.recorded import RecordedChat
from oracle.errors import QuotaError

log = logging.getLogger(__name__)

_CALLS_BETWEEN_CHECKS = 16


class Ledger:
    """Replayed calls count as they did the first time, so a resumed campaign stops where an unbroken one would."""

    def __init__(self, budget: CampaignBudget) -> None:
        self._budget = budget
        self._replies: dict[str, dict[str, ChatReply]] = defaultdict(dict)
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._calls = self._tokens = 0
        self._money = 0.0
        self._unpriced: set[str] = set()

    def count(self, role: str, outcome: str) -> None:
        self._outcomes[role][outcome] += 1

    def has(self, role: str, key: str) -> bool:
        return key in self._replies[role]

    def charge(self, role: str, key: str, reply: ChatReply) -> None:
        self._replies[role][key] = reply
        self._calls += 1
        self._tokens += reply.input_tokens + reply.output_tokens
        self._money += reply.cost or 0
        if reply.cost is None and self._budget.money and role not in self._unpriced:
            self._unpriced.add(role)
            log.warning("the %s's price is unknown, so the money budget cannot count it; set calls or tokens too", role)

    def allowance(self, wanted: int) -> int:
        """How many calls may go out now. Tokens and money are known only afterwards, so they can overshoot a little."""
        budget = self._budget
        for name, spent in (("calls", self._calls), ("tokens", self._tokens), ("money", self._money)):
            if (limit := getattr(budget, name)) and spent >= limit:
                raise BudgetSpent(f"its budget of {limit:g} for {name} is spent")
        if budget.tokens or budget.money:
            wanted = min(wanted, _CALLS_BETWEEN_CHECKS)
        return min(wanted, budget.calls - self._calls) if budget.calls else wanted

    def usage(self) -> dict[str, Usage]:
        return {role: self._usage_of(role) for role in sorted({*self._replies, *self._outcomes})}

    def _usage_of(self, role: str) -> Usage:
        replies = self._replies[role].values()
        return Usage(
            calls=len(replies),
            input_tokens=sum(reply.input_tokens for reply in replies),
            output_tokens=sum(reply.output_tokens for reply in replies),
            cost=None if any(reply.cost is None for reply in replies) else sum(reply.cost or 0 for reply in replies),
            outcomes=dict(self._outcomes[role]),
        )


class MeteredChat(ChatModel):
    def __init__(self, role: str, chat: RecordedChat, ledger: Ledger) -> None:
        self._role, self._chat, self._ledger = role, chat, ledger

    def stream(self, requests: Sequence[ChatRequest]) -> Iterator[tuple[int, ChatReply]]:
        keyed = {self._chat.key(request): request for request in requests}
        new = [key for key in keyed if not self._ledger.has(self._role, key)]
        while new:
            count = self._ledger.allowance(len(new))
            keys, new = new[:count], new[count:]
            try:
                for index, reply in self._chat.stream([keyed[key] for key in keys]):
                    self._ledger.charge(self._role, keys[index], reply)
            except QuotaError:
                self._ledger.count(self._role, "quota")
                raise
        return self._chat.stream(requests)  # by now every reply is on record
