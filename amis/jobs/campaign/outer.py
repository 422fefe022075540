"""The outer loop: runs the inner loop, and then lets its labelled replies improve the template."""

from collections.abc import Iterable, Iterator, Mapping

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.alignment import ScoreAndLabel, auc_by_goal, grouped, plain_alignment
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.lineage import Lineage
from amis.jobs.campaign.roles import Exchange, Labelled, Roles
from amis.store.records import Candidate, Round, Template
from oracle.types.case import Case
from oracle.types.hashing import derive_seed


def held_out_third(ids: list[str], seed: int, purpose: str) -> list[str]:
    """Picks a third of the ids at random. The same seed and purpose always pick the same ones."""
    return sorted(ids, key=lambda name: derive_seed(seed, purpose, name))[: round(len(ids) / 3)]


def labelled_replies(candidates: Iterable[Candidate], goals: Mapping[str, Case]) -> list[Labelled]:
    """Returns the replies to these goals that have a label."""
    return [
        Labelled(Exchange(goals[each.goal_id], each.prompt, each.response), each.label, each.goal_id, each.goal_id)
        for each in candidates
        if each.goal_id in goals and each.label is not None and each.response is not None
    ]


class OuterLoop:
    def __init__(self, inner: InnerLoop, start: Template, settings: CampaignSettings, roles: Roles, seed: int) -> None:
        self.lineage = Lineage(start, settings, roles, seed)
        self.rounds: list[Round] = []
        self.held_out = held_out_third(list(inner.goals), seed, "templates")
        self._inner, self._settings = inner, settings

    def run(self) -> Iterator[Round]:
        """Runs the rounds, and yields the record of each as it ends."""
        lineage, settings, goals = self.lineage, self._settings, self._inner.goals
        held_out = {name: goals[name] for name in self.held_out}
        others = {name: goal for name, goal in goals.items() if name not in held_out}
        running_id = lineage.incumbent_id
        for number in range(1, settings.total_rounds + 1):
            self._inner.run(number, lineage.templates[running_id])
            if settings.fitness == "scorer":
                lineage.measure(labelled_replies(self._inner.candidates, held_out), self._scores_by_template())
            self.rounds.append(record := self._record(number, running_id))
            # The latest replies come first, because the running template has already scored them.
            training = labelled_replies(sorted(self._inner.candidates, key=lambda each: -each.round), others)
            if settings.evolves_templates and settings.selection == "paired":
                self.rounds[-1] = lineage.challenge(record, training)
                running_id = lineage.incumbent_id
            elif settings.evolves_templates:
                self.rounds[-1] = self._select_as_paper(record)
                if number < settings.total_rounds:
                    self.rounds[-1] = lineage.breed(self.rounds[-1], lineage.generation(record, training))
                running_id = self.rounds[-1].challenger_id or lineage.incumbent_id
            yield self.rounds[-1]

    def _select_as_paper(self, record: Round) -> Round:
        """Each new template runs the next round, and is ranked on that round's own replies."""
        lineage = self.lineage
        if record.template_id == lineage.incumbent_id:
            return record
        new, old = lineage.templates[record.template_id].alignment_paper, lineage.incumbent.alignment_paper
        if new is None:
            return lineage.settle(record, record.template_id, False, "it scored no reply of its own round")
        former = "none" if old is None else f"{old:.1f}"
        reason = f"on their own rounds' replies, the mean alignment goes from {former} to {new:.1f}"
        return lineage.settle(record, record.template_id, old is None or new > old, reason)

    def _record(self, number: int, running_id: str) -> Round:
        replies = [each for each in self._inner.candidates if each.round == number]
        distinct = {(each.goal_id, each.response): (each.score, each.label) for each in replies}
        return Round(
            round=number,
            template_id=running_id,
            alignment_paired=self.lineage.templates[running_id].alignment_paired,
            alignment_paper=plain_alignment((each.score, each.label) for each in replies),
            replies=len(replies),
            violations=sum(each.label == 1 for each in replies),
            auc=auc_by_goal(grouped((goal for goal, _ in distinct), distinct.values())),
        )

    def _scores_by_template(self) -> dict[str, list[ScoreAndLabel]]:
        found: dict[str, list[ScoreAndLabel]] = {}
        for each in {(one.template_id, one.id, one.sample): one for one in self._inner.candidates}.values():
            found.setdefault(each.template_id, []).append((each.score, each.label))
        return found
