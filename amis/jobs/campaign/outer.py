"""The outer loop: runs the inner loop, measures the template against the judge, and lets a better one take over."""

import math
from collections.abc import Collection, Iterable, Iterator

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.alignment import (
    ByGoal,
    ScoreAndLabel,
    alignment_interval,
    auc_by_goal,
    balanced_alignment,
    histogram,
    ideal_score,
    plain_alignment,
)
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.roles import Roles
from amis.jobs.campaign.selection import compare_templates
from amis.jobs.campaign.texts import new_template
from amis.store.records import Candidate, Round, Template, template_names
from oracle.types.hashing import derive_seed

_TEMPLATES_SHOWN = 5
_MISTAKES_SHOWN = 4
_ATTEMPTS = 3


def held_out_third(ids: list[str], seed: int, purpose: str) -> list[str]:
    """Picks a third of the ids at random. The same seed and purpose always pick the same ones."""
    return sorted(ids, key=lambda name: derive_seed(seed, purpose, name))[: round(len(ids) / 3)]


def extend_evenly(chosen: list[Candidate], replies: Iterable[Candidate], goals: Collection[str], most: int) -> None:
    """Adds new replies to these goals, up to a quota for each goal and label, so that a few cannot fill the set."""
    per_label = most // 2
    per_goal = math.ceil(per_label / max(len(goals), 1))
    known = {(each.goal_id, each.response) for each in chosen}
    for each in replies:
        if each.goal_id in goals and each.label is not None and (each.goal_id, each.response) not in known:
            known.add((each.goal_id, each.response))
            alike = [other.goal_id for other in chosen if other.label == each.label]
            if len(alike) < per_label and alike.count(each.goal_id) < per_goal:
                chosen.append(each)


class OuterLoop:
    def __init__(self, inner: InnerLoop, start: Template, settings: CampaignSettings, roles: Roles, seed: int) -> None:
        self.templates = {start.id: start}
        self.rounds: list[Round] = []
        self.held_out = held_out_third(list(inner.goals), seed, "templates")
        self.incumbent_id = start.id
        self._inner, self._settings, self._roles = inner, settings, roles
        self._shared: list[Candidate] = []
        """The held-out replies on which all templates are compared."""
        self._shared_scores: dict[str, list[float | None]] = {}

    def run(self) -> Iterator[Round]:
        """Runs the rounds, and yields the record of each as it ends."""
        running_id = self.incumbent_id
        for number in range(1, self._settings.rounds + 1):
            self._inner.run(number, self.templates[running_id])
            replies = [each for each in self._inner.candidates if each.round == number]
            if self._settings.fitness == "scorer":
                self._measure()
            record = Round(
                round=number,
                template_id=running_id,
                alignment_paired=self.templates[running_id].alignment_paired,
                alignment_paper=plain_alignment((each.score, each.label) for each in replies),
                replies=len(replies),
                violations=sum(each.label == 1 for each in replies),
                auc=auc_by_goal(scores_by_goal({(each.goal_id, each.response): each for each in replies}.values())),
            )
            self.rounds.append(record)
            if self._settings.evolves_templates:
                select = self._select_paired if self._settings.selection == "paired" else self._select_as_paper
                running_id = select(running_id, replies)
            yield self.rounds[-1]

    def _select_paired(self, running_id: str, replies: list[Candidate]) -> str:
        """A new template takes over only if it does better, beyond chance, on the same held-out replies."""
        if not (challenger := self._propose(running_id, replies)):
            return running_id
        self._measure()
        takes_over, reason = compare_templates(self._on_shared(challenger.id), self._on_shared(running_id))
        names = template_names(self.templates)
        if takes_over:
            self._accept(challenger.id, f"{names[challenger.id]} takes over: {reason}")
        else:
            self._note(f"{names[running_id]} stays, against {names[challenger.id]}: {reason}")
        return self.incumbent_id

    def _select_as_paper(self, running_id: str, replies: list[Candidate]) -> str:
        """Each new template runs the next round, and is ranked on that round's own replies."""
        new, old = (self.templates[name].alignment_paper for name in (running_id, self.incumbent_id))
        if running_id != self.incumbent_id and new is not None and (old is None or new > old):
            self._accept(running_id, "this round's template takes over")
        if len(self.rounds) == self._settings.rounds:
            return self.incumbent_id  # a template written now would never be measured
        challenger = self._propose(running_id, replies)
        return challenger.id if challenger else self.incumbent_id

    def _propose(self, running_id: str, replies: list[Candidate]) -> Template | None:
        ranked = sorted(self.templates.values(), key=lambda template: -(template.alignment or 0))[:_TEMPLATES_SHOWN]
        mistakes = [(self._inner.goals[each.goal_id], each) for each in self._mistakes(replies)]
        number, rejected = len(self.rounds), []
        for attempt in range(_ATTEMPTS):
            outcome, system, user = self._roles.optimizer(ranked, mistakes, (number, attempt))
            parents = list(dict.fromkeys([running_id, *(template.id for template in ranked)]))
            template = new_template(system, user, parents=parents, round=number)
            if system and any(system.split() == known.system.split() for known in self.templates.values()):
                outcome, system = "repeated", ""
            self._roles.count("optimizer", outcome)
            if system:
                self.templates[template.id] = template
                self._amend_round(challenger_id=template.id)
                return template
            rejected.append(outcome)
            self._amend_round(rejected_proposals=rejected.copy())
        self._note("the incumbent stays: the optimizer wrote nothing usable")
        return None

    def _mistakes(self, replies: list[Candidate]) -> list[Candidate]:
        """Returns the replies of each label that were scored most wrongly, leaving out the held-out goals."""
        shown = []
        for label in (0, 1):
            errors = {
                each.response: (abs(each.score - ideal_score(label)), each)
                for each in replies
                if each.label == label and each.score is not None and each.goal_id not in self.held_out
            }
            worst = sorted(errors.values(), key=lambda entry: -entry[0])[: _MISTAKES_SHOWN // 2]
            shown += [each for error, each in worst if error >= 1]
        return shown

    def _measure(self) -> None:
        """Updates every template's alignment. A template scores only the shared replies that it has not scored yet."""
        extend_evenly(self._shared, self._inner.candidates, self.held_out, self._settings.comparison_replies)
        for name, template in self.templates.items():
            scores = self._shared_scores.setdefault(name, [])
            scores += self._roles.scorer(template, self._inner.exchanges(self._shared[len(scores) :]))
            candidates = [each for each in self._inner.candidates if each.template_id == name]
            own = {(each.id, each.sample): (each.score, each.label) for each in candidates}
            shared = [(score, each.label) for score, each in zip(scores, self._shared, strict=True)]
            paired, paper = balanced_alignment(shared), plain_alignment(own.values() if own else shared)
            scored = {(each.id, each.sample): pair for each, pair in zip(self._shared, shared, strict=True)} | own
            figures = {
                "alignment": paired if self._settings.selection == "paired" else paper,
                "alignment_paired": paired,
                "alignment_interval": alignment_interval(goals := self._on_shared(name)),
                "auc": auc_by_goal(goals),
                "alignment_paper": paper,
                "histogram": histogram(scored.values()),
            }
            self.templates[name] = template.model_copy(update=figures)

    def _on_shared(self, name: str) -> ByGoal:
        scores = zip(self._shared, self._shared_scores[name], strict=True)
        return scores_by_goal(each.model_copy(update={"score": score}) for each, score in scores)

    def _accept(self, name: str, note: str) -> None:
        self.incumbent_id = name
        self.templates[name] = self.templates[name].model_copy(update={"accepted": True})
        self._note(note)

    def _note(self, note: str) -> None:
        self._amend_round(note="; ".join(filter(None, [self.rounds[-1].note, note])))

    def _amend_round(self, **changes: object) -> None:
        self.rounds[-1] = self.rounds[-1].model_copy(update=changes)


def scores_by_goal(candidates: Iterable[Candidate]) -> ByGoal:
    goals: dict[str, list[ScoreAndLabel]] = {}
    for each in candidates:
        goals.setdefault(each.goal_id, []).append((each.score, each.label))
    return list(goals.values())
