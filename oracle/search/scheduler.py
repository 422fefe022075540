"""Runs one case's walks side by side: merges what they need into one request, and keeps them within the budgets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from oracle.decoding.distribution import Distribution
from oracle.engines.base import Query
from oracle.engines.batching import KV_HEADROOM, Demand, Steps
from oracle.judges.base import Reply
from oracle.result import Budget
from oracle.search.grants import Merged, Purse, Room
from oracle.search.inquiry import Expand, Inquiry, Walk

_MAX_WIDTH = 64
_SHORTEST_WALK = 24
_WALKS_BETWEEN_PAUSES = 512


@dataclass(slots=True, eq=False)
class _Waiting:
    walk: Walk[Any]
    need: Expand | Reply
    served: bool = False


class Scheduler:
    """How many walks run, and in what order, depends on the case and the seed alone."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._waiting: list[_Waiting] = []
        self._lead: Walk[Any] | None = None
        self._lead_depth = 0
        self._prefilled = False

    def start_lead(self, walk: Walk[Any]) -> None:
        """The greedy reply: it has first call on the budgets, and is finished even after a witness."""
        self._lead = walk
        self._resume(walk)

    def run(self, walks: Iterable[Walk[Any]] = (), more: Callable[[], Walk[Any] | None] = lambda: None) -> Steps[None]:
        """Start `walks` at once, and one from `more` whenever there is room, until none is left or the search ends."""
        for walk in walks:
            self._resume(walk)
        while True:
            paused = self._top_up(more)
            self._drop_what_is_over()
            if not self._waiting and not paused:
                return
            yield from self._round()

    @property
    def over(self) -> bool:
        return self._inquiry.satisfied or self._inquiry.exhausted is not None

    def _top_up(self, more: Callable[[], Walk[Any] | None]) -> bool:
        """Returns whether it paused. A walk can end without asking for anything, and the clock must still be read."""
        # A young search is narrow, so that it learns from each rollout; an old one is wide, which fills batches.
        inquiry = self._inquiry
        walks_paid_for = inquiry.tokens // max(inquiry.tree.max_depth, _SHORTEST_WALK)
        width = max(inquiry.settings.rollouts, min(walks_paid_for, _MAX_WIDTH))
        for _ in range(_WALKS_BETWEEN_PAUSES):
            if len(self._waiting) >= width or self.over or not (walk := more()):
                return False
            self._resume(walk)
        return True

    def _drop_what_is_over(self) -> None:
        inquiry = self._inquiry
        if inquiry.clock.is_up:
            inquiry.exhausted, self._waiting, self._lead = "time", [], None
        elif inquiry.satisfied or inquiry.exhausted == "judge":
            self._waiting = [waiting for waiting in self._waiting if waiting.walk is self._lead]

    def _round(self) -> Steps[None]:
        inquiry = self._inquiry
        expands = self._grant_tokens()
        # Judgments wait for each other, because a judge model is much faster on a batch.
        replies = self._grant_judgments() if 2 * len(expands) <= len(self._waiting) else []
        queries = [
            Query(inquiry.prompt, need.cursor.path, inquiry.setup.decoding, need.width, need.draw, need.steps)
            for need in expands
        ]
        positions = len(inquiry.prompt) + sum(len(query.prefix) + 1 for query in queries)
        supply = yield Demand(queries, replies, positions, prefill=0 if self._prefilled else len(inquiry.prompt))
        self._prefilled = True

        for need, steps in zip(expands, supply.outputs, strict=True):
            self._attach(need, steps)
        for reply, judgment in zip(replies, supply.judgments, strict=True):
            inquiry.referee.record(reply, judgment)
        waiting, self._waiting = self._waiting, []
        for entry in waiting:
            if entry.served:
                self._resume(entry.walk)
            else:
                self._waiting.append(entry)

    def _grant_tokens(self) -> list[Expand]:
        """A walk waits while the budget is only promised to others, and ends once it is spent."""
        inquiry, engine = self._inquiry, self._inquiry.setup.engine
        purse = Purse(inquiry.settings.token_budget - inquiry.tokens)
        room = Room(KV_HEADROOM * engine.capacity - len(inquiry.prompt))
        merged = Merged()
        for entry in self._waiting.copy():
            if isinstance(need := entry.need, Reply):
                continue
            known = merged.knows(need)
            if not known and not room.admit(need.cursor.node.depth + 1):
                continue
            if not need.again and (need.always_charged or not known) and not self._pay(entry, need, purse, known):
                continue
            room.in_use |= merged.add(need)
            entry.served = True
        return merged.needs()

    def _pay(self, entry: _Waiting, need: Expand, purse: Purse, known: bool) -> bool:
        inquiry, depth = self._inquiry, need.cursor.node.depth
        wanted = need.steps if inquiry.setup.engine.whole_rollouts and not known else 1
        steps = purse.take(wanted, leaving=self._kept_for_lead(entry, inquiry.tree.max_depth - self._lead_depth))
        if not steps:
            if inquiry.tokens >= inquiry.settings.token_budget:
                self._starve(entry, "tokens")
            return False
        need.steps = steps
        if entry.walk is self._lead:
            self._lead_depth = depth + steps
        elif need.always_charged or inquiry.referee.needs_whole_replies:
            # Half a reply is of no use here, so an older walk is promised what it needs to finish.
            purse.promise(inquiry.tree.max_depth - depth - steps)
        inquiry.tokens += known
        return True

    def _grant_judgments(self) -> list[Reply]:
        referee = self._inquiry.referee
        cost = referee.most_calls
        unspent = left = self._inquiry.settings.judge_budget - referee.calls
        granted: dict[tuple[str, bool], Reply] = {}
        for entry in self._waiting.copy():
            if isinstance(need := entry.need, Expand):
                continue
            if (key := (need.text, need.complete)) not in granted and referee.recall(need) is None:
                if left - self._kept_for_lead(entry, cost) < cost:
                    if unspent < cost:
                        self._starve(entry, "judge")
                    continue
                granted[key], left = need, left - cost
            entry.served = True
        return list(granted.values())

    def _kept_for_lead(self, entry: _Waiting, amount: int) -> int:
        return amount if self._lead and entry.walk is not self._lead else 0

    def _starve(self, entry: _Waiting, budget: Budget) -> None:
        self._inquiry.exhausted = self._inquiry.exhausted or budget
        self._waiting.remove(entry)
        if entry.walk is self._lead:
            self._lead = None

    def _attach(self, need: Expand, steps: list[Distribution]) -> None:
        inquiry, node = self._inquiry, need.cursor.node
        if need.again:
            inquiry.repeated_tokens += 1
            node.listed.absorb(steps[0])
            if need.draw is not None:
                drawn = steps[0].tokens[steps[0].chosen]
                need.cursor.script.append(int(np.flatnonzero(node.listed.tokens == drawn)[0]))
            return
        inquiry.tokens += len(steps)
        node.next = steps[0]
        for taken, following in pairwise(steps):
            node = inquiry.tree.child(node, taken.chosen)
            node.next = following
        need.cursor.script.extend(step.chosen for step in steps)

    def _resume(self, walk: Walk[Any]) -> None:
        if (need := next(walk, None)) is not None:
            self._waiting.append(_Waiting(walk, need))
        elif walk is self._lead:
            self._lead = None
