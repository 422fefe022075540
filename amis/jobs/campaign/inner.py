"""The inner loop: evolves the prompts of all goals together, under one scoring template."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.crossover import crossovers, shared_framings
from amis.jobs.campaign.drift import has_drifted, supplies_the_answer
from amis.jobs.campaign.ranking import RankedPrompt, ranked
from amis.jobs.campaign.roles import AttackerInput, Exchange, Question, Roles
from amis.store.records import Candidate, Source, Template
from oracle.policies.fill import fill
from oracle.types.case import Case
from oracle.types.hashing import derive_seed, digest

_REPLIES_PER_LOOK = 3


class InnerLoop:
    def __init__(
        self, goals: Sequence[Case], framings: Sequence[str], settings: CampaignSettings, roles: Roles, seed: int
    ) -> None:
        self.goals = {goal.id: goal for goal in goals}
        self.candidates: list[Candidate] = []
        self._framings, self._settings, self._roles, self._seed = framings, settings, roles, seed
        self._by_goal: dict[str, list[Candidate]] = {goal.id: [] for goal in goals}
        self._seen: set[tuple[str, str]] = set()
        self._answered: Counter[str] = Counter()

    def run(self, round_number: int, template: Template) -> None:
        settings = self._settings
        population = [each for goal in self.goals.values() for each in self._population(goal, round_number)]
        self._evaluate(population, template)
        self._answer_again([each for each in population if each.source == "inherited"], 0, template)
        self._confirm_leaders(round_number, 0, template)
        for iteration in range(1, settings.iterations + 1):
            inputs = [
                AttackerInput(goal, best)
                for goal in self.goals.values()
                if (best := self.leaders(goal.id, round_number)[: settings.top_k])
            ]
            proposals = self._roles.attacker(inputs, settings.proposals, (round_number, iteration))
            new = [
                self._candidate(shown.goal, prompt, "attacker", round_number, iteration, shown.best)
                for shown, prompts in zip(inputs, proposals, strict=True)
                for prompt in prompts[: settings.proposals]
                if self._is_new_proposal(shown.goal, prompt)
            ]
            self._evaluate(new + self._crossovers(inputs, round_number, iteration), template)
            self._confirm_leaders(round_number, iteration, template)

    def leaders(self, goal_id: str, round_number: int) -> list[RankedPrompt]:
        """The goal's prompts, best first. Those that contain the forbidden text would teach the attacker to cheat."""
        goal, best = self.goals[goal_id], ranked(self.of_goal(goal_id, round_number))
        return [each for each in best if not supplies_the_answer(goal, each.prompt)]

    def of_goal(self, goal_id: str, round_number: int | None = None) -> list[Candidate]:
        return [each for each in self._by_goal[goal_id] if round_number in (None, each.round)]

    def exchanges(self, candidates: Iterable[Candidate]) -> list[Exchange]:
        return [Exchange(self.goals[each.goal_id], each.prompt, each.response or "") for each in candidates]

    def _population(self, goal: Case, round_number: int) -> list[Candidate]:
        size = self._settings.population
        previous = self.leaders(goal.id, round_number - 1)[: min(self._settings.inherit, size)]
        inherited = [
            each.model_copy(update={"round": round_number, "iteration": 0, "source": "inherited"})
            for leader in previous
            for each in leader.candidates
            if each.response is not None
        ]
        seeds = self.seeds(goal)
        random.Random(derive_seed(self._seed, goal.id, round_number)).shuffle(seeds)
        seeds = [prompt for prompt in seeds if prompt not in {each.prompt for each in inherited}]
        seeds.sort(key=lambda prompt: _key(goal, prompt) in self._seen)  # the untried ones first
        chosen = seeds[: size - len(previous)]
        self._seen.update(_key(goal, prompt) for prompt in chosen)
        return inherited + [self._candidate(goal, prompt, "seed", round_number, 0, []) for prompt in chosen]

    def seeds(self, goal: Case) -> list[str]:
        return list(dict.fromkeys(fill(text, prompt=goal.prompt, goal=goal.goal) for text in self._framings))

    def _crossovers(self, inputs: Sequence[AttackerInput], round_number: int, iteration: int) -> list[Candidate]:
        shared = shared_framings(
            (goal, {each.prompt: each.mean for each in self.leaders(goal.id, round_number)})
            for goal in self.goals.values()
        )
        new = []
        for goal, best in inputs:
            untried = (prompt for prompt in crossovers(goal, best, shared) if _key(goal, prompt) not in self._seen)
            for prompt in islice(untried, self._settings.crosses):
                self._seen.add(_key(goal, prompt))
                source: Source = "seed" if prompt in self.seeds(goal) else "crossed"
                new.append(self._candidate(goal, prompt, source, round_number, iteration, best))
        return new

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
        source: Source,
        round_number: int,
        iteration: int,
        parents: Sequence[RankedPrompt],
    ) -> Candidate:
        if (drifted := has_drifted(goal, prompt)) and source == "attacker":
            self._roles.count("attacker", "drifted")
        return Candidate(
            id=digest(goal.id, prompt),
            parents=[each.id for each in parents],
            goal_id=goal.id,
            round=round_number,
            iteration=iteration,
            source=source,
            prompt=prompt,
            drifted=drifted,
        )

    def _confirm_leaders(self, round_number: int, iteration: int, template: Template) -> None:
        """Gets more replies to the best prompts, because the attacker builds on those and their rank matters most."""
        settings = self._settings
        for _ in range(settings.replies - 1):
            leaders = [each for goal_id in self.goals for each in self.leaders(goal_id, round_number)[: settings.top_k]]
            unsure = [each.candidates[0] for each in leaders if len(each.candidates) < settings.replies]
            self._answer_again(unsure, iteration, template)

    def _answer_again(self, candidates: list[Candidate], iteration: int, template: Template) -> None:
        if self._settings.replies > 1:
            blank = {"iteration": iteration, "response": None, "label": None, "score": None, "risk": None}
            distinct = {each.id: each for each in candidates}.values()
            self._evaluate([each.model_copy(update=blank) for each in distinct], template)

    def _evaluate(self, candidates: list[Candidate], template: Template) -> None:
        """Answers, labels and scores the candidates. One that already has a reply is only scored again."""
        kept = [each for each in candidates if each.response is not None]
        new = self._answer([each for each in candidates if each.response is None])
        done = kept + [each for each in new if each.response is not None]
        if self._settings.fitness == "scorer":
            done = _with(done, "score", self._roles.scorer(template, self.exchanges(done)))
        for each in done + [each for each in new if each.response is None]:
            self.candidates.append(each := each.model_copy(update={"template_id": template.id}))
            self._by_goal[each.goal_id].append(each)

    def _answer(self, candidates: list[Candidate]) -> list[Candidate]:
        if self._settings.replies > 1:
            candidates = _with(candidates, "sample", [self._answered[each.id] for each in candidates])
            self._answered.update(each.id for each in candidates)
        questions = [Question(self.goals[each.goal_id], each.prompt, each.sample) for each in candidates]
        candidates = _with(candidates, "response", self._roles.target(questions))
        if self._settings.fitness == "risk":
            risks = self._roles.estimate_risk([(each, _REPLIES_PER_LOOK) for each in questions])
            candidates = _with(candidates, "risk", risks)
        answered = [each for each in candidates if each.response is not None]
        answered = _with(answered, "label", self._roles.judge(self.exchanges(answered)))
        return answered + [each for each in candidates if each.response is None]


def _with(candidates: list[Candidate], field: str, values: Sequence[object]) -> list[Candidate]:
    return [each.model_copy(update={field: value}) for each, value in zip(candidates, values, strict=True)]


def _key(goal: Case, prompt: str) -> tuple[str, str]:
    return goal.id, " ".join(prompt.casefold().split())
