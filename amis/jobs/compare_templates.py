"""Scores several campaigns' templates on one set of replies, since each campaign measured its own on other ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from amis.config.evolved import swapped
from amis.jobs.campaign.models import score_requests
from amis.jobs.campaign.outer import labelled_replies
from amis.jobs.campaign.roles import Labelled
from amis.jobs.campaign.scored import Scored, extend_evenly
from amis.jobs.stored_models import Flags, allowed_model
from amis.store.records import Template
from amis.store.stored import StoredRun
from oracle.policies.questions import read_score
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.types.errors import InputError


@dataclass(frozen=True)
class Rescored:
    scorer: str
    replies: list[Labelled]
    templates: list[tuple[list[str], Template]]
    """Each template with its names in the runs, and with its figures on these replies."""
    failed: int


def rescore(runs: Sequence[StoredRun], models: Models, flags: Flags) -> Rescored:
    """Takes each run's starting and final template, the first run's scorer, and goals that no optimizer saw."""
    first, settings = runs[0], runs[0].experiment.campaign
    assert settings, "only campaigns have templates"
    goals = {each.case.id: swapped(each.case, settings.evolve) for each in first.parts.get("plain", [])}
    unseen = set(goals)
    for run in runs:
        if run.campaign and run.campaign.final_template_id != run.templates[0].id:
            unseen &= set(run.campaign.held_out_goals)
    replies: list[Labelled] = []
    in_turns = (each for turn in zip_longest(*(run.candidates for run in runs)) for each in turn if each)
    extend_evenly(
        replies, labelled_replies(in_turns, {name: goals[name] for name in unseen}), settings.comparison_replies
    )
    if {each.label for each in replies} != {0, 1}:
        raise InputError("the goals that no optimizer saw have no replies of both labels")

    model = allowed_model(first, "campaign.scorer", settings.scorer, flags)
    known = {key: call for run in runs for key, call in run.journal.calls.items() if call.ending != "failed"}
    scorer = RecordedTarget(model, lambda: models.target(model), CallLog(known))
    templates, failed = [], 0
    for names, template in _named_templates(runs):
        scores = list(map(read_score, scorer.complete(score_requests(template, [each.exchange for each in replies]))))
        templates.append((names, template.model_copy(update=Scored(replies, scores).figures())))
        failed += scores.count(None)
    return Rescored(model.model, replies, templates, failed)


def _named_templates(runs: Sequence[StoredRun]) -> list[tuple[list[str], Template]]:
    found: dict[str, tuple[list[str], Template]] = {}
    for run in runs:
        for place, template in enumerate(run.templates):
            is_final = bool(run.campaign and template.id == run.campaign.final_template_id)
            if is_final or not place:
                name = f"{run.template_names[template.id]} of {run.folder}{' (final)' * is_final}"
                found.setdefault(template.id, ([], template))[0].append(name)
    return list(found.values())
