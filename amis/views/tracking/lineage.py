"""A campaign's templates together with their ancestors in earlier runs."""

from dataclasses import dataclass
from pathlib import Path

from amis.store.records import Origin, Template
from amis.store.stored import TEMPLATES
from amis.views.tracking.privacy import origin_run, shareable_templates
from amis.views.tracking.store import Store


@dataclass(frozen=True)
class Member:
    run_id: str
    template: Template


def ancestors(store: Store, start: Template, folder: Path) -> list[Member]:
    """Oldest first, as far back as they can be found. The last is `start` itself, as its own run recorded it."""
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
    if run := origin_run(origin, heir):
        return shareable_templates(run)
    tracked = store.find(origin.run_id)
    content = tracked.read_artifact(TEMPLATES) if tracked else None
    return [Template.model_validate_json(line) for line in (content or b"").splitlines()]
