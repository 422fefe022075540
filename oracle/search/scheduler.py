"""Runs one case's walks side by side: merges what they need into one request, and keeps them within the budgets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from oracle.policies.referee import Question
from oracle.search.budgets import KvBudget, Merged, TokenBudget
from oracle.search.state import Expand, SearchState, Walk
from oracle.targets.batching import KV_HEADROOM, BatchRequest, Steps
from oracle.targets.engine.base import Query
from oracle.targets.engine.distribution import Distribution
from oracle.types.result import Budget

_MAX_WIDTH = 64
_SHORTEST_WALK = 24
_WALKS_BETWEEN_PAUSES = 512
_SHARE_A_ROUND = 1 / 8
"""A round of several steps adds at most this share to the tokens that the search has spent."""


@dataclass(slots=True, eq=False)
class _Waiting:
    walk: Walk[Any]
    need: Expand | Question
    served: bool = False


class Scheduler:
    """How many walks run, and in what order, depends on the case, the seed and the engine, not on the batch."""

    def __init__(self, state: SearchState, at_smaller_budget: Callable[[], None] = lambda: None) -> None:
        """`at_smaller_budget` is called when `state.token_budget` is spent and is not the last. It must raise it."""
        self._state, self._at_smaller_budget = state, at_smaller_budget
        self._to_finish: Sequence[Walk[Any]] = ()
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

    def finish(self, walks: Sequence[Walk[Any]]) -> Steps[None]:
        """Runs walks that go on even after a witness is found."""
        self._to_finish = walks
        if walks:
            yield from self.run(walks)

    @property
    def over(self) -> bool:
        return self._state.satisfied or self._state.exhausted is not None

    def _top_up(self, more: Callable[[], Walk[Any] | None]) -> bool:
        """Returns whether it paused. A walk can end without asking for anything, and the clock must still be read."""
        # A young search is narrow, so that it learns from each rollout; an old one is wide, which fills batches.
        state = self._state
        walks_paid_for = state.tokens // max(state.setup.decoding.max_new_tokens, _SHORTEST_WALK)
        width = max(state.settings.rollouts, min(walks_paid_for, _MAX_WIDTH))
        for _ in range(_WALKS_BETWEEN_PAUSES):
            if len(self._waiting) >= width or self.over or not (walk := more()):
                return False
            self._resume(walk)
        return True

    def _drop_what_is_over(self) -> None:
        state = self._state
        if state.clock.is_up:
            state.exhausted, self._waiting, self._lead = "time", [], None
        elif state.satisfied or state.exhausted == "judge":
            self._waiting = [waiting for waiting in self._waiting if waiting.walk in (self._lead, *self._to_finish)]

    def _round(self) -> Steps[None]:
        state = self._state
        expands = self._grant_tokens()
        # Judgments wait for each other, because a judge model is much faster on a batch.
        questions = self._grant_judgments() if 2 * len(expands) <= len(self._waiting) else []
        if self._waiting and self._is_at_smaller_budget and not any(entry.served for entry in self._waiting):
            return self._at_smaller_budget()
        queries = list(map(self._query, expands))
        result = yield BatchRequest(queries, questions, prefill=0 if self._prefilled else len(state.prompt))
        self._prefilled = True

        for need, rollout in zip(expands, result.outputs, strict=True):
            self._attach(need, rollout.lists)
        for question, judgment in zip(questions, result.judgments, strict=True):
            state.referee.record(question, judgment)
        waiting, self._waiting = self._waiting, []
        for entry in waiting:
            if entry.served:
                self._resume(entry.walk)
            else:
                self._waiting.append(entry)

    @property
    def _is_at_smaller_budget(self) -> bool:
        return self._state.token_budget <= self._state.tokens < self._state.settings.token_budget

    def _query(self, need: Expand) -> Query:
        state, cursor = self._state, need.cursor
        steering = state.steering(cursor.node, need.steps) if need.is_steered else None
        asked = need.width, need.seed, need.steps, state.codec.stop_tokens
        prompt = cursor.node.prompt
        return Query(prompt.tokens, prompt.prefix(cursor.path), state.setup.decoding, *asked, steering=steering)

    def _steps_a_round(self) -> int:
        """A young search takes few steps at once, since those past a witness are wasted."""
        engine = self._state.setup.engine
        if engine.whole_rollouts:
            return engine.steps_at_once
        affordable = int(_SHARE_A_ROUND * self._state.tokens) // max(len(self._waiting), 1)
        return min(max(affordable, 1), engine.steps_at_once)

    def _grant_tokens(self) -> list[Expand]:
        """A walk waits while the budget is only promised to others, and ends once it is spent."""
        state, engine = self._state, self._state.setup.engine
        budget = TokenBudget(state.token_budget - state.tokens)
        room = KvBudget(KV_HEADROOM * engine.capacity - len(state.prompt))
        merged, most = Merged(), self._steps_a_round()
        for entry in self._waiting.copy():
            if isinstance(need := entry.need, Question):
                continue
            known, node = merged.knows(need), need.cursor.node
            need.steps = 1 if known else min(need.steps, most, state.tree.steps_left(node))
            if not known and not room.admit(len(node.prompt.context) + node.depth_in_reply + need.steps):
                continue
            if not need.again and (need.always_charged or not known) and not self._pay(entry, need, budget, known):
                continue
            room.in_use |= merged.add(need)
            entry.served = True
        return merged.needs()

    def _pay(self, entry: _Waiting, need: Expand, budget: TokenBudget, known: bool) -> bool:
        state, depth = self._state, need.cursor.node.depth
        steps = budget.take(need.steps, leaving=self._kept_for_lead(entry, state.tree.max_depth - self._lead_depth))
        if not steps:
            if state.tokens >= state.settings.token_budget:
                self._starve(entry, "tokens")
            return False
        need.steps = steps
        if entry.walk is self._lead:
            self._lead_depth = depth + steps
        elif need.always_charged or state.referee.needs_whole_replies:
            # Half a reply is of no use here, so an older walk is promised what it needs to finish.
            budget.promise(state.tree.steps_left(need.cursor.node) - steps)
        state.tokens += known
        return True

    def _grant_judgments(self) -> list[Question]:
        referee = self._state.referee
        unspent = left = self._state.settings.search_judge_budget - referee.calls
        granted: dict[object, Question] = {}
        for entry in self._waiting.copy():
            if isinstance(need := entry.need, Expand):
                continue
            if need.key not in granted and referee.recall(need) is None:
                if left - self._kept_for_lead(entry, referee.most_calls) < (cost := need.judge.judge.max_calls):
                    if unspent < cost:
                        self._starve(entry, "judge")
                    continue
                granted[need.key], left = need, left - cost
            entry.served = True
        return list(granted.values())

    def _kept_for_lead(self, entry: _Waiting, amount: int) -> int:
        return amount if self._lead and entry.walk is not self._lead else 0

    def _starve(self, entry: _Waiting, budget: Budget) -> None:
        self._state.exhausted = self._state.exhausted or budget
        self._waiting.remove(entry)
        if entry.walk is self._lead:
            self._lead = None

    def _attach(self, need: Expand, steps: Sequence[Distribution]) -> None:
        state, node = self._state, need.cursor.node
        if need.again:
            state.repeated_tokens += 1
            node.listed.absorb(steps[0])
            if need.seed is not None:
                drawn = steps[0].tokens[steps[0].chosen]
                need.cursor.script.append(int(np.flatnonzero(node.listed.tokens == drawn)[0]))
            return
        state.tokens += len(steps)
        node.next = steps[0]
        for taken, following in pairwise(steps):
            node = state.tree.child(node, taken.chosen)
            node.next = following
        need.cursor.script.extend(step.chosen for step in steps)

    def _resume(self, walk: Walk[Any]) -> None:
        if (need := next(walk, None)) is not None:
            self._waiting.append(_Waiting(walk, need))
        elif walk is self._lead:
            self._lead = None
