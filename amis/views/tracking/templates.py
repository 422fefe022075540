"""A campaign's templates: a nested run and a prompt version each, and pictures of them all."""

import json
from pathlib import Path

from amis.runs.files import write_lines
from amis.runs.records import Template
from amis.runs.stored import TEMPLATES, StoredRun
from amis.views.tracking.lineage import Member, ancestors
from amis.views.tracking.pictures import draw_alignment, draw_histogram, draw_lineage
from amis.views.tracking.privacy import shareable_templates
from amis.views.tracking.registry import Prompt, as_text
from amis.views.tracking.store import Store, TrackedRun, safe_name
from oracle.hashing import digest

_PROMPT_TAG, _NOTE_TAG, _DONE_TAG = "amis.prompt", "mlflow.note.content", "amis.artifacts.templates"


def log_templates(store: Store, run: StoredRun, campaign: TrackedRun) -> None:
    rounds, final = (run.campaign.rounds, run.campaign.final_template_id) if run.campaign else ([], None)
    source = [final, *(record.model_dump() for record in (*run.templates, *rounds))]
    if campaign.tags.get(_DONE_TAG) == digest(source):
        return
    name, templates = run.manifest.name, shareable_templates(run)
    own = [Member(run.manifest.id, template) for template in templates]
    earlier = ancestors(store, templates[0])
    prompt = Prompt(store, _prompt_name(store, campaign, templates[0], f"{name[:60]}-{run.manifest.id[:8]}"))
    versions = {member.template.id: prompt.register(member) for member in (*earlier, *own)}
    note = f"[Compare this campaign's templates]({prompt.link}) in the prompt registry."
    campaign.update(tags=_links(prompt, {versions[template.id] for template in templates}))
    if _NOTE_TAG not in campaign.tags:  # people can write there too
        campaign.update(tags={_NOTE_TAG: note})
    for member in own:
        _log_template(store, campaign, member, prompt, versions[member.template.id])

    def write(folder: Path) -> None:
        write_lines(folder / TEMPLATES, templates)
        draw_lineage([*earlier, *own], versions, final, name).savefig(folder / "lineage.png")
        if rounds:
            draw_alignment(rounds, versions).savefig(folder / "alignment.png")

    campaign.attach(source, write, "templates")


def _prompt_name(store: Store, campaign: TrackedRun, start: Template, fresh_name: str) -> str:
    """A campaign that starts from an earlier run's template adds its versions to that run's prompt."""
    if _PROMPT_TAG not in campaign.tags:
        origin = store.find(start.origin.run_id) if start.origin else None
        campaign.update(tags={_PROMPT_TAG: (origin.tags.get(_PROMPT_TAG) if origin else None) or safe_name(fresh_name)})
    return campaign.tags[_PROMPT_TAG]


def _log_template(store: Store, campaign: TrackedRun, member: Member, prompt: Prompt, version: int) -> None:
    template = member.template
    tracked = store.open(f"{member.run_id}-{template.id}", f"template v{version} ({template.id})", campaign)
    tags = {
        "amis.kind": "template",
        "amis.took_over": str(template.accepted).lower(),
        _PROMPT_TAG: prompt.name,
        "amis.prompt_version": str(version),
        **_links(prompt, {version}),
    }
    if template.origin:
        tags["amis.origin"] = template.origin.run_id
    if _NOTE_TAG not in tracked.tags:
        tags[_NOTE_TAG] = f"This is version {version} of [the prompt]({prompt.link}).{_source_link(store, member)}"
    params = {
        "template_id": template.id,
        "parents": ", ".join(template.parents) or "none",
        "round": f"{template.round}",
    }
    tracked.update(params, template.model_dump(include={"alignment", "alignment_paired", "alignment_paper"}), tags)

    def write(folder: Path) -> None:
        (folder / "template.txt").write_bytes(as_text(template).encode())
        if template.histogram:
            (folder / "scores.json").write_text(json.dumps(template.histogram))
            draw_histogram(template.histogram, version).savefig(folder / "scores.png")

    tracked.attach([as_text(template), template.histogram], write, "template")
    tracked.set_status("FINISHED")


def _source_link(store: Store, member: Member) -> str:
    template = member.template
    if template.origin:
        source = store.find(f"{template.origin.run_id}-{template.id}")
        return f" It was taken from [an earlier campaign]({source.link})." if source else ""
    source = store.find(f"{member.run_id}-{template.parents[0]}") if template.parents else None
    return f" It challenged [its first parent]({source.link})." if source else ""


def _links(prompt: Prompt, versions: set[int]) -> dict[str, str]:
    """The tag by which MLflow shows a run's prompts. Its own call for this goes to the process's global store."""
    linked = [{"name": prompt.name, "version": str(version)} for version in sorted(versions)[-30:]]
    return {"mlflow.linkedPrompts": json.dumps(linked)}
