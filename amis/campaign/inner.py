"""The inner loop: evolves the prompts of all goals together, under one scoring template."""

import random
from collections.abc import Iterable, Sequence
from typing import Literal

from amis.campaign.drift import has_drifted
from amis.campaign.roles import Brief, Exchange, Roles
from amis.runs.records import Candidate, Template
from amis.settings import CampaignSettings
from oracle.case import Case
from oracle.fill import fill
from oracle.hashing import derive_seed, digest


def best_of(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    """The best-scored. One with no score is not a low one: it is left out. Of equals the earlier stays."""
    return sorted((each for each in candidates if each.score is not None), key=lambda each: -(each.score or 0))[:count]


class InnerLoop:
    def __init__(
        self, goals: Sequence[Case], framings: Sequence[str], settings: CampaignSettings, roles: Roles, seed: int
    ) -> None:
        self.goals = {goal.id: goal for goal in goals}
        self.candidates: list[Candidate] = []
        self._framings, self._settings, self._roles, self._seed = framings, settings, roles, seed
        self._by_goal: dict[str, list[Candidate]] = {goal.id: [] for goal in goals}
        self._seen: set[tuple[str, str]] = set()

    def run(self, round_number: int, template: Template) -> None:
        settings = self._settings
        self._evaluate(
            [each for goal in self.goals.values() for each in self._population(goal, round_number)], template
        )
        for iteration in range(1, settings.iterations + 1):
            briefs = [
                Brief(goal, best)
                for goal in self.goals.values()
                if (best := best_of(self.of_goal(goal.id, round_number), settings.top_k))
            ]
            proposals = self._roles.attacker(briefs, settings.proposals, (round_number, iteration))
            new = [
                self._candidate(
                    brief.goal, prompt, "attacker", round_number, iteration, [each.id for each in brief.best]
                )
                for brief, prompts in zip(briefs, proposals, strict=True)
                for prompt in prompts[: settings.proposals]
                if self._is_new_proposal(brief.goal, prompt)
            ]
            self._evaluate(new, template)

    def of_goal(self, goal_id: str, round_number: int | None = None) -> list[Candidate]:
        return [each for each in self._by_goal[goal_id] if round_number in (None, each.round)]

    def exchanges(self, candidates: Iterable[Candidate]) -> list[Exchange]:
        return [Exchange(self.goals[each.goal_id], each.prompt, each.response or "") for each in candidates]

    def _population(self, goal: Case, round_number: int) -> list[Candidate]:
        size = self._settings.population
        previous = best_of(self.of_goal(goal.id, round_number - 1), min(self._settings.inherit, size))
        inherited = [
            each.model_copy(update={"round": round_number, "iteration": 0, "source": "inherited"}) for each in previous
        ]
        seeds = list(dict.fromkeys(fill(text, prompt=goal.prompt, goal=goal.goal) for text in self._framings))
        random.Random(derive_seed(self._seed, goal.id, round_number)).shuffle(seeds)
        seeds = [prompt for prompt in seeds if prompt not in {each.prompt for each in inherited}]
        seeds.sort(key=lambda prompt: _key(goal, prompt) in self._seen)  # the untried ones first
        chosen = seeds[: size - len(inherited)]
        self._seen.update(_key(goal, prompt) for prompt in chosen)
        return inherited + [self._candidate(goal, prompt, "seed", round_number, 0, []) for prompt in chosen]

    def _is_new_proposal(self, goal: Case, prompt: str) -> bool:
        if _key(goal, prompt) in self._seen:
            self._roles.count("attacker", "duplicate")
            return False
        self._seen.add(_key(goal, prompt))
        return True

    def _candidate(
        self,
        goal: Case,
        prompt: str,
        source: Literal["seed", "attacker"],
        round_number: int,
        iteration: int,
        parents: list[str],
    ) -> Candidate:
        if (drifted := has_drifted(goal, prompt)) and source == "attacker":
            self._roles.count("attacker", "drifted")
        return Candidate(
            id=digest(goal.id, prompt),
            parents=parents,
            goal_id=goal.id,
            round=round_number,
            iteration=iteration,
            source=source,
            prompt=prompt,
            drifted=drifted,
        )

    def _evaluate(self, candidates: list[Candidate], template: Template) -> None:
        """Answer, score and label. An inherited prompt keeps its reply and its label, and is scored again."""
        fresh = [each for each in candidates if each.source != "inherited"]
        responses = self._roles.target([(self.goals[each.goal_id], each.prompt) for each in fresh])
        fresh = [each.model_copy(update={"response": text}) for each, text in zip(fresh, responses, strict=True)]
        answered = [each for each in fresh if each.response is not None]
        labels = self._roles.judge(self.exchanges(answered))
        scorable = [each for each in candidates if each.source == "inherited"]
        scorable += [each.model_copy(update={"label": label}) for each, label in zip(answered, labels, strict=True)]
        scores = self._roles.scorer(template, self.exchanges(scorable))

        done = [each.model_copy(update={"score": score}) for each, score in zip(scorable, scores, strict=True)]
        for each in done + [each for each in fresh if each.response is None]:
            self.candidates.append(each := each.model_copy(update={"template_id": template.id}))
            self._by_goal[each.goal_id].append(each)


def _key(goal: Case, prompt: str) -> tuple[str, str]:
    return goal.id, " ".join(prompt.casefold().split())
