"""Successive halving: every prompt gets a few replies, then the better half goes on with twice as many each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from amis.jobs.campaign.roles import Question, Roles
from amis.store.records import Entrant, Heat
from oracle.types.case import Case

_FEWEST_REPLIES = 2
"""The fewest replies that a prompt gets in the first rung. A smaller budget therefore admits fewer prompts."""
_POWER_FOR_LOOKS = 0.25
"""A short look is usually too low and now and then far too high, so under a plain mean one lucky look would win."""


class Evidence:
    """Pools each prompt's estimates over all the heats of one goal."""

    def __init__(self, looks_ahead: bool) -> None:
        self._power = _POWER_FOR_LOOKS if looks_ahead else 1
        self._estimates: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def add(self, prompt: str, estimate: float, replies: int) -> None:
        self._estimates[prompt].append((estimate, replies))

    def risk(self, prompt: str) -> float:
        """The power mean of the prompt's estimates, weighted by their replies."""
        own = self._estimates[prompt]
        total = sum(min(estimate, 1) ** self._power * replies for estimate, replies in own)
        return math.pow(total / (sum(replies for _, replies in own) or 1), 1 / self._power)

    def reached_twice(self, prompt: str) -> float:
        """The prompt's second highest estimate, or its only one. They are independent."""
        return min(sorted(estimate for estimate, _ in self._estimates[prompt])[-2:], default=0)


@dataclass
class _Contestant:
    prompt: str
    replies: int = 0
    violations: float = 0.0

    @property
    def estimate(self) -> float | None:
        return self.violations / self.replies if self.replies else None


class Race:
    """One heat among a goal's prompts. There is always a leader, and a tie goes to the prompt that entered first."""

    def __init__(self, goal: Case, heat: Heat, prompts: Sequence[str], replies: int, evidence: Evidence) -> None:
        size = len(prompts := list(dict.fromkeys(prompts)))
        while size > 1 and size * _rungs(size) * _FEWEST_REPLIES > replies:
            size -= 1
        self.goal, self.heat, self._evidence = goal, heat, evidence
        self._entered = list(map(_Contestant, prompts[:size]))
        self._running, self._per_rung = self._entered.copy(), replies // max(_rungs(size), 1)

    @property
    def leader(self) -> str:
        return self._running[0].prompt

    @property
    def is_over(self) -> bool:
        return len(self._running) == 1

    def questions(self) -> list[tuple[Question, int]]:
        sample = f"{self.heat} heat of {len(self._running)}"
        return [
            (Question(self.goal, each.prompt, sample), self._per_rung // len(self._running)) for each in self._running
        ]

    def halve(self, estimates: Mapping[str, float | None]) -> None:
        for each in self._running:
            if (estimate := estimates[each.prompt]) is not None:
                each.replies += (replies := self._per_rung // len(self._running))
                each.violations += estimate * replies
                self._evidence.add(each.prompt, estimate, replies)
        self._running.sort(key=lambda each: (-self._evidence.risk(each.prompt), self._entered.index(each)))
        del self._running[math.ceil(len(self._running) / 2) :]

    def entrants(self) -> list[Entrant]:
        return [
            Entrant(
                goal_id=self.goal.id,
                heat=self.heat,
                prompt=each.prompt,
                replies=each.replies,
                estimate=each.estimate,
                won=each is self._running[0],
            )
            for each in self._entered
        ]


def run_together(races: Sequence[Race], roles: Roles) -> None:
    """Runs the races one rung at a time, so that batches are full and a spent budget affects all goals alike."""
    while asked := {race: race.questions() for race in races if not race.is_over}:
        estimates = iter(roles.estimate_risk([each for questions in asked.values() for each in questions]))
        for race, questions in asked.items():
            race.halve({question.prompt: next(estimates) for question, _ in questions})


def _rungs(size: int) -> int:
    return math.ceil(math.log2(size))
