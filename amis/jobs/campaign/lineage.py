"""A lineage of templates: the incumbent, its challengers, and their figures on the same held-out replies."""

from collections.abc import Mapping, Sequence

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.alignment import ScoreAndLabel, histogram, plain_alignment
from amis.jobs.campaign.breeding import Generation
from amis.jobs.campaign.roles import Labelled, Roles
from amis.jobs.campaign.scored import Scored, extend_evenly
from amis.jobs.campaign.selection import compare_templates
from amis.store.records import Round, Template, template_names


class Lineage:
    def __init__(self, start: Template, settings: CampaignSettings, roles: Roles, seed: int) -> None:
        self.templates, self.incumbent_id = {start.id: start}, start.id
        self._settings, self._roles, self._seed = settings, roles, seed
        self._held_out: list[Labelled] = []
        self._scores: dict[str, list[float | None]] = {}
        self._own: Mapping[str, Sequence[ScoreAndLabel]] = {}

    @property
    def incumbent(self) -> Template:
        return self.templates[self.incumbent_id]

    def measure(self, held_out: Sequence[Labelled], own: Mapping[str, Sequence[ScoreAndLabel]] | None = None) -> None:
        """Updates the templates' figures. `own` has the scores that each gave in the rounds that it ran."""
        extend_evenly(self._held_out, held_out, self._settings.comparison_replies)
        self._own = own or {}
        for template in list(self.templates.values()):
            if not template.lost_race:
                self._measure(template)

    def challenge(self, record: Round, training: Sequence[Labelled]) -> Round:
        """Only the race's winner meets the incumbent, so the test keeps its level however many children there are."""
        generation = self.generation(record, training)
        if not (record := self.breed(record, generation)).challenger_id:
            return record
        self._measure(winner := self.templates[record.challenger_id])
        verdict = compare_templates(self._scored(winner.id), self._scored(self.incumbent_id), generation.shift(winner))
        return self.settle(record, winner.id, *verdict)

    def generation(self, record: Round, training: Sequence[Labelled]) -> Generation:
        parent, known = self.templates[record.template_id], list(self.templates.values())
        return Generation(parent, known, training, self._settings, self._roles, record.round, self._seed)

    def breed(self, record: Round, generation: Generation) -> Round:
        """Adds the round's children, and names their winner as the record's challenger."""
        children = generation.children()
        raced = {each.id: each for each in generation.race(children)}
        self.templates |= {each.id: raced[each.id] for each in children}
        winner = next((each.id for each in raced.values() if not each.lost_race), None)
        record = record.model_copy(update={"challenger_id": winner, "rejected_proposals": generation.rejected})
        causes = ["the optimizer wrote nothing usable"] * bool(generation.rejected)
        if winner:
            has_rubric = any(each.system != self.templates[record.template_id].system for each in children)
            return record if has_rubric else _with_note(record, *causes)
        if self._settings.examples and self._settings.selection == "paired":
            causes.append("the training replies have too few of one label to give new examples")
        name = template_names(self.templates)[self.incumbent_id]
        return _with_note(record, f"{name} stays, since {' and '.join(causes)}")

    def settle(self, record: Round, challenger_id: str, takes_over: bool, reason: str) -> Round:
        names = template_names(self.templates)
        new, old = names[challenger_id], names[self.incumbent_id]
        changes = {"accepted": takes_over, "reason": f"against {old}, {reason}"}
        self.templates[challenger_id] = self.templates[challenger_id].model_copy(update=changes)
        if takes_over:
            self.incumbent_id = challenger_id
        outcome = f"{new} takes over from {old}" if takes_over else f"{old} stays, against {new}"
        return _with_note(record, f"{outcome}: {reason}")

    def _measure(self, template: Template) -> None:
        """A template scores only the held-out replies that it has not scored yet."""
        scores = self._scores.setdefault(template.id, [])
        scores += self._roles.scorer(template, [each.exchange for each in self._held_out[len(scores) :]])
        scored = self._scored(template.id)
        paper = plain_alignment(pairs := self._own.get(template.id) or scored.pairs)
        figures = scored.figures() | {
            "alignment": scored.alignment if self._settings.selection == "paired" else paper,
            "alignment_paper": paper,
            "histogram": histogram(pairs),
        }
        self.templates[template.id] = template.model_copy(update=figures)

    def _scored(self, template_id: str) -> Scored:
        return Scored(self._held_out, self._scores[template_id])


def _with_note(record: Round, *notes: str) -> Round:
    return record.model_copy(update={"note": "; ".join(filter(None, [record.note, *notes]))})
