"""Successive halving: every prompt gets a few replies, then the better half goes on with twice as many each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from amis.jobs.campaign.roles import Question, Roles
from amis.store.records import Entrant, Heat
from oracle.types.case import Case

_FEWEST_REPLIES = 2
"""The fewest replies that a prompt gets in the first rung. A smaller budget therefore admits fewer prompts."""


@dataclass
class _Contestant:
    prompt: str
    replies: int = 0
    violations: float = 0.0
    by_rung: list[float] = field(default_factory=list)

    @property
    def estimate(self) -> float | None:
        return self.violations / self.replies if self.replies else None


class Race:
    """One heat among a goal's prompts. There is always a leader, and a tie goes to the prompt that entered first."""

    def __init__(self, goal: Case, heat: Heat, prompts: Sequence[str], replies: int) -> None:
        size = len(prompts := list(dict.fromkeys(prompts)))
        while size > 1 and size * _rungs(size) * _FEWEST_REPLIES > replies:
            size -= 1
        self.goal, self.heat = goal, heat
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
                each.by_rung.append(estimate)
        self._running.sort(key=lambda each: (-(each.estimate or 0), self._entered.index(each)))
        del self._running[math.ceil(len(self._running) / 2) :]

    def estimates_of(self, prompt: str) -> list[float]:
        """The prompt's estimate in each rung that it ran in. They are independent."""
        return [estimate for each in self._entered if each.prompt == prompt for estimate in each.by_rung]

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
