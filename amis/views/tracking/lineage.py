"""A campaign's templates together with their ancestors in earlier runs, all as MLflow may see them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from amis.store.records import Origin, Template
from amis.store.stored import TEMPLATES, StoredRun
from amis.views.tracking.privacy import shareable_templates
from amis.views.tracking.store import Store
from oracle.types.errors import InputError


@dataclass(frozen=True)
class Member:
    run_id: str
    template: Template


def own_templates(store: Store, run: StoredRun) -> list[Template]:
    """A secret can be handed down through any number of campaigns, so all their rules are used for masking."""
    line = {run.manifest.id: run}
    while (earlier := _origin_run(run.templates[0].origin, run.folder)) and earlier.manifest.id not in line:
        line[earlier.manifest.id] = run = earlier
    return shareable_templates(list(line.values()), store.is_private)


def ancestors(store: Store, start: Template, folder: Path) -> list[Member]:
    """Return them oldest first, as far back as they can be found. The last is `start`, as its own run recorded it."""
    line: list[Member] = []
    visited: set[str] = set()
    while (origin := start.origin) and origin.run_id not in visited:
        visited.add(origin.run_id)
        wanted = {start.id}
        for template in reversed(_templates_of(store, origin, folder)):  # a run lists parents before their children
            if template.id in wanted:
                line.append(Member(origin.run_id, template))
                wanted.update(template.parents)
                start = template
    return line[::-1]


def fate(template: Template) -> str:
    if not template.round:
        return "starting template"
    return f"round {template.round}, {'took over' if template.accepted else 'not taken'}"


def _templates_of(store: Store, origin: Origin, heir: Path) -> list[Template]:
    if run := _origin_run(origin, heir):
        return own_templates(store, run)
    tracked = store.find(origin.run_id)
    content = tracked.read_artifact(TEMPLATES) if tracked else b""
    return [Template.model_validate_json(line) for line in content.splitlines()]


def _origin_run(origin: Origin | None, heir: Path) -> StoredRun | None:
    """Find the run that a template was taken from, in its old folder or, after a move, beside the folder `heir`."""
    if not origin:
        return None
    for folder in (Path(origin.folder), heir.parent / Path(origin.folder).name):
        with suppress(InputError, OSError):
            if (run := StoredRun.load(folder)).manifest.id == origin.run_id and run.templates:
                return run
    return None
