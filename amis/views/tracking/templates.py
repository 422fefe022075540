"""A campaign's templates: each gets a nested run and a prompt version, and the campaign gets pictures of them."""

import json
from pathlib import Path

from amis.store.files import write_lines
from amis.store.records import Template
from amis.store.stored import TEMPLATES
from amis.views import tables
from amis.views.content import Report
from amis.views.lineage import by_round, fate
from amis.views.tracking import markdown
from amis.views.tracking.lineage import lineage
from amis.views.tracking.registry import Prompt, as_text
from amis.views.tracking.store import Store, TrackedRun, safe_name

_PROMPT_TAG = "amis.prompt"


class TrackedTemplates:
    def __init__(self, store: Store, report: Report, campaign: TrackedRun) -> None:
        run = report.run
        self._store, self._run, self._campaign = store, run, campaign
        self._members = lineage(run, store.is_private)
        self._templates = [each.template for each in self._members if each.run_id == run.manifest.id]
        self._rows = {row["id"]: row for row in tables.templates(report, with_losers=True).rows}
        self._final = run.campaign.final_template_id if run.campaign else None
        self._prompt = Prompt(store, self._prompt_name()) if store.has_registry else None
        self._versions = {each.template.id: self._prompt.register(each) for each in self._members if self._prompt}
        self._names = {each.template.id: self._ancestor_name(each.template) for each in self._members}
        self._names |= run.template_names
        self._links: dict[str, str] = {}

    def log(self) -> list[str]:
        """Logs the templates, and returns their lineage as blocks of Markdown."""
        # MLflow's comparison of runs has a row for each tag, which puts two lineages side by side.
        rounds = {f"lineage.round_{number:02}": text for number, text in by_round(self._run).items()}
        self._campaign.update(tags=self._linked_versions(self._templates) | rounds)
        for template in self._templates:
            self._log_template(template)
        source = [self._final, self._names, *(template.model_dump() for template in self._templates)]
        self._campaign.attach(source, self._write_overview, "templates")
        rows = [self._rows[each.id] | {"id": None, "why": None} for each in self._templates if not each.lost_race]
        reasons = [markdown.text(f"Round {number}: {text}.") for number, text in by_round(self._run).items()]
        return [self._origin(self._templates[0]), markdown.table(tables.Table(rows), self._links), *reasons]

    def _prompt_name(self) -> str:
        """A campaign that starts from an earlier run's template adds its versions to that run's prompt."""
        manifest, origin = self._run.manifest, self._templates[0].origin
        if _PROMPT_TAG not in self._campaign.tags:
            earlier = self._store.find(origin.run_id) if origin else None
            name = earlier.tags.get(_PROMPT_TAG) if earlier else None
            self._campaign.update(tags={_PROMPT_TAG: name or safe_name(f"{self._run.name[:60]}-{manifest.id[:8]}")})
        return self._campaign.tags[_PROMPT_TAG]

    def _ancestor_name(self, template: Template) -> str:
        return f"version {self._versions[template.id]}" if self._prompt else template.id[:8]

    def _log_template(self, template: Template) -> None:
        name = self._names[template.id]
        key, title = f"{self._run.manifest.id}-{template.id}", f"template {name} ({template.id})"
        tracked = self._store.open(key, title, self._campaign)
        self._links[name] = tracked.link
        tags = {"amis.kind": "template", "amis.took_over": str(fate(template) == "took over").lower()}
        tags |= {"amis.outcome": fate(template), "mlflow.source.name": f"template: {fate(template)}"}
        tags |= {f"amis.{key}": text for key in ("change", "reason") if (text := getattr(template, key))}
        if self._prompt:
            version = self._versions[template.id]
            tags |= {_PROMPT_TAG: self._prompt.name, "amis.prompt_version": str(version)}
            self._rows[template.id]["in the registry"] = f"version {version}"
            self._links[f"version {version}"] = self._prompt.link(version)
        if template.origin:
            tags["amis.origin"] = template.origin.run_id
        parents = ", ".join(template.parents) or "none"
        params = {"template_id": template.id, "parents": parents, "round": f"{template.round}"}
        params["examples"] = str(len(template.examples))
        figures = template.model_dump(include={"alignment", "alignment_paired", "alignment_paper", "auc", "auc_pooled"})
        figures |= dict(zip(("alignment_low", "alignment_high"), template.alignment_interval or (), strict=False))
        tracked.update(params, figures, tags | self._linked_versions([template]))
        why = f"{name} {fate(template)}, with {template.change}: {template.reason}." if template.reason else ""
        row = tables.Table([self._rows[template.id] | {"why": None}])
        tracked.describe([markdown.text(why), self._origin(template), markdown.table(row, self._links)])

        def write(folder: Path) -> None:
            from amis.views.tracking.pictures import draw_histogram

            (folder / "template.txt").write_bytes(as_text(template).encode())
            if template.histogram:
                (folder / "scores.json").write_text(json.dumps(template.histogram))
                draw_histogram(template.histogram, name).savefig(folder / "scores.png")

        tracked.attach([name, as_text(template), template.histogram], write, "template")
        tracked.set_status("FINISHED")

    def _write_overview(self, folder: Path) -> None:
        from amis.views.tracking.pictures import draw_alignment, draw_lineage  # Matplotlib takes a second to import

        write_lines(folder / TEMPLATES, self._templates)
        draw_lineage(self._members, self._names, self._final, self._run.name).savefig(folder / "lineage.png")
        draw_alignment(self._templates, self._names, self._final).savefig(folder / "alignment.png")

    def _origin(self, template: Template) -> str:
        if not template.origin:
            return ""
        source = self._store.find(f"{template.origin.run_id}-{template.id}")
        earlier = markdown.link("an earlier campaign", source.link if source else None)
        return f"Template {self._names[template.id]} was taken from {earlier}."

    def _linked_versions(self, templates: list[Template]) -> dict[str, str]:
        """MLflow shows a run's prompts by this tag. Its own call for that would write to the global tracking URI."""
        if not self._prompt:
            return {}
        versions = sorted({self._versions[template.id] for template in templates})[-30:]
        linked = [{"name": self._prompt.name, "version": str(version)} for version in versions]
        return {"mlflow.linkedPrompts": json.dumps(linked)}
