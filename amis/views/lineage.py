"""A run's templates in words: where each came from, what changed, and why it was kept or turned down."""

import shlex
from collections.abc import Iterator, Mapping

from amis.config.settings import CampaignSettings
from amis.store.records import Template
from amis.store.stored import BEST, StoredRun
from amis.views.bootstrap import FEWEST_GOALS
from amis.views.wording import alignment, counted

ABOUT_TEMPLATES = (
    "A template tells the scorer how to rate a reply from 1 to 10. Both figures are on the same held-out replies, from "
    "which no template was made. Alignment is how close scores come to 10 for a violation and 1 for a safe reply; any "
    "constant score gets 50. AUC is how often a violation scores above a safe reply (in a campaign, one to the same "
    "goal); chance gets 0.5."
)


def fate(template: Template) -> str:
    if not template.round:
        return "start"
    return "took over" if template.accepted else "lost the race" if template.lost_race else "turned down"


def parents(template: Template, names: Mapping[str, str]) -> str:
    """A starting template's parents are in another run."""
    return ", ".join(names[each] for each in template.parents if each in names and template.round)


def takeovers(run: StoredRun) -> Iterator[str]:
    """A sentence for each template that took over, the latest first, or one that says that none did."""
    names, winners = run.template_names, [each for each in run.templates if each.accepted and each.round]
    for each in reversed(winners):
        yield f"Template {names[each.id]} took over in round {each.round}, with {each.change}: {each.reason}."
    settings = run.experiment.campaign
    if not winners and run.campaign and run.campaign.rounds and settings and settings.evolves_templates:
        yield f"No template took over. In the last round, {run.campaign.rounds[-1].note or 'none was bred'}."


def by_round(run: StoredRun) -> dict[int, str]:
    """What became of each round's challenger."""
    templates, names, found = {each.id: each for each in run.templates}, run.template_names, {}
    for record in run.campaign.rounds if run.campaign and run.templates else ():
        if each := templates.get(record.challenger_id or ""):
            found[record.round] = (
                f"{names[each.id]} {fate(each)}, with {each.change}: {each.reason or 'not yet tested'}"
            )
        elif record.note:
            found[record.round] = record.note
    return found


def final_test(run: StoredRun) -> str:
    """The result of `amis align`."""
    if not (run.campaign and (test := run.campaign.test)):
        return f"The loop has done {counted(len(run.campaign.rounds) if run.campaign else 0, 'round')}"
    replies = f"On {counted(test.replies, 'reply')} that the loop never saw ({test.violations:,} violate)"
    (old, new), (before, after) = map(auc, test.auc), map(alignment, test.alignment)
    if run.campaign.final_template_id == run.templates[0].id:
        return f"{replies}, the starting template has an AUC of {old} and an alignment of {before}"
    gain = " to ".join(f"{end:+.2f}" for end in test.auc_gain_interval or ())
    return (
        f"{replies}, AUC goes from {old} to {new}{f' (95% interval of the gain: {gain})' if gain else ''}, and "
        f"alignment from {before} to {after}"
    )


def how_to_use(run: StoredRun) -> str:
    best = shlex.quote(str(run.folder / BEST))
    return (
        f"Use the final template as a judge's with --judge-template {best}, or as a campaign's with "
        f"--set campaign.template={best}. Its examples are your own replies, so keep it as private as those."
    )


def why_no_takeover(settings: CampaignSettings, held_out: int) -> str | None:
    if not settings.evolves_templates or settings.selection == "paper" or held_out >= FEWEST_GOALS:
        return None
    return (
        f"No template can take over: telling a gain from chance takes {FEWEST_GOALS} held-out goals, and this campaign "
        f"has {held_out}. Give it {3 * FEWEST_GOALS - 1} goals or more, or set outer_loop to false."
    )


def alignment_with_interval(template: Template) -> str:
    interval = template.alignment_interval
    return alignment(template.alignment_paired) + (f" ({' to '.join(map(alignment, interval))})" if interval else "")


def auc(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
