"""A campaign's templates together with their ancestors in earlier runs, all as MLflow may see them."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from amis.store.records import Template
from amis.store.stored import StoredRun
from amis.views.tracking.privacy import shareable_templates
from oracle.types.errors import InputError


class Member(NamedTuple):
    run_id: str
    template: Template


def lineage(run: StoredRun, store_is_private: bool) -> list[Member]:
    """Returns the ancestors, oldest first and as far back as their folders can be found, and then the run's own."""
    runs = {run.manifest.id: run}
    while (earlier := _origin_run(run)) and earlier.manifest.id not in runs:
        runs[earlier.manifest.id] = run = earlier
    line, members = list(runs.values()), []
    wanted = {template.id for template in line[0].templates}
    for generation, each in enumerate(line):
        # A secret can be handed down through any number of campaigns, so the rules of all earlier ones mask too.
        for template in reversed(shareable_templates(line[generation:], store_is_private)):  # children first
            if template.id in wanted:
                members.append(Member(each.manifest.id, template))
                wanted.update(template.parents)
        wanted = {each.templates[0].id}
    return members[::-1]


def _origin_run(heir: StoredRun) -> StoredRun | None:
    """Finds the run that gave the starting template, in its old folder or, after a move, beside the heir's."""
    if not (origin := heir.templates[0].origin):
        return None
    for folder in (Path(origin.folder), heir.folder.parent / Path(origin.folder).name):
        with suppress(InputError, OSError):
            if (run := StoredRun.load(folder)).manifest.id == origin.run_id and run.templates:
                return run
    return None
