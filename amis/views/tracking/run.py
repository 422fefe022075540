"""One run folder as one MLflow run."""

import json
import shutil
from datetime import datetime
from pathlib import Path

from amis.store.manifest import flatten
from amis.store.stored import CANDIDATES, StoredRun
from amis.views import campaign, headline, lineage, tables
from amis.views.content import Report
from amis.views.decision import enclosing
from amis.views.redaction import without_texts
from amis.views.report import REPORT, SPREADSHEET
from amis.views.tracking import markdown
from amis.views.tracking.metrics import run_metrics
from amis.views.tracking.store import Store, TrackedRun
from amis.views.tracking.templates import TrackedTemplates
from amis.views.tracking.traces import log_witnesses
from amis.views.wording import describe_changes, risk_with_interval


def log_run(store: Store, run: StoredRun, status: str) -> TrackedRun:
    manifest, study = run.manifest, enclosing(run)
    parent = store.find(manifest.parent) if manifest.parent else None
    if study and not parent:
        parent = log_run(store, study, status)
    name = _name_in(study, run) if study else run.name
    tracked = store.open(manifest.id, name, parent, datetime.fromisoformat(manifest.created).timestamp())
    report = Report(
        run, hide=not run.experiment.oracle.log_texts, cut_short=status != "FINISHED" and not run.journal.cap_reached
    )
    tracked.update(_params(run), run_metrics(report), _tags(report))
    if report.decision.decision or "amis.gate" in tracked.tags:  # a run can be resumed without its gate
        tracked.update(tags={"amis.gate": report.decision.decision or "none"})
    if run.campaign:
        for key in ("alignment_paired", "alignment_paper", "auc", "replies", "violations"):
            tracked.update_series(key, {entry.round: getattr(entry, key) for entry in run.campaign.rounds})
    if run.tune:
        complete = [trial for trial in run.tune.trials if trial.state == "complete"]
        tracked.update_series("trial_value", {trial.number: trial.value for trial in complete})
    description = describe(report) + (TrackedTemplates(store, report, tracked).log() if run.templates else [])
    tracked.describe(description)
    if not parent:
        store.save_view()
        first, *rest = description  # MLflow shows only the first line until a description is unfolded
        store.describe([f"Last logged: {markdown.link(run.name, tracked.link)}. {first}", *rest])
    if run.experiment.oracle.log_texts and status != "RUNNING":
        _attach_texts(run, tracked)
        if not report.hidden:
            log_witnesses(store, run, tracked)
    # The end is the folder's last write, because a run can be logged long after it ended.
    ended = None if status == "RUNNING" else max(file.stat().st_mtime for file in run.folder.glob("*.json*"))
    tracked.set_status(status, ended)
    return tracked


def describe(report: Report) -> list[str]:
    """Returns blocks of Markdown. The decision and its caveats come first, since a long description loses its end."""
    gates = [sentence for _, sentence in report.decision.sentences()]
    caveats = [f"Caveat: {caveat}" for caveat in report.decision.caveats]
    takeovers = list(lineage.takeovers(report.run))[:1]
    opening = " ".join([*gates[:1], *takeovers, *[headline.findings(report)] * (not gates)])
    sentences = [opening, *[headline.findings(report)] * bool(gates), *caveats, *gates[1:]]
    sentences += campaign.what_changed(report.run)
    return [
        *map(markdown.text, sentences),
        *(markdown.table(build(report), {}) for build in (tables.summaries, tables.policies)),
    ]


def _name_in(study: StoredRun, run: StoredRun) -> str:
    """The name is made from the settings, since a run is logged before its sweep or study lists it."""
    tune = study.experiment.tune
    axes = tune.space if tune and study.manifest.kind == "tune" else study.experiment.sweep or {}
    base = flatten(study.manifest.settings)
    changes = {
        key: value
        for key, value in flatten(run.manifest.settings).items()
        if key in axes or (value != base.get(key) and key.startswith(tuple(f"{axis}." for axis in axes)))
    }
    return f"{run.folder.resolve().name}: {describe_changes(without_texts(changes, run.experiment.oracle.log_texts))}"


def _params(run: StoredRun) -> dict[str, str]:
    manifest = run.manifest
    used = {
        "decoding": manifest.decoding.model_dump(),
        "dtype": manifest.dtype,
        "fingerprints": manifest.shown_fingerprints,
    }
    values = flatten(without_texts(run.used_settings, run.experiment.oracle.log_texts) | used)
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
        if key != "name" and value not in (None, [])
    }


def _tags(report: Report) -> dict[str, str]:
    """The source is a column of every table of runs, whichever view is chosen, so it carries the decision."""
    run, manifest, decision, risk = report.run, report.run.manifest, report.decision.decision, report.summary.risk
    outcome = [f"gate {decision}"] * bool(decision) + ([f"risk {risk_with_interval(risk)}"] if risk else [])
    tags = {
        "amis.kind": manifest.kind,
        "amis.version": manifest.version,
        "mlflow.source.name": ", ".join(outcome) or "amis",
    }
    tags |= {"amis.folder": str(run.folder.resolve()), "amis.experiment": manifest.name}
    if run.campaign:
        tags["amis.final_template"] = run.campaign.final_template_id
        tags["amis.stopped_early"] = str(bool(run.campaign.stopped)).lower()
    if run.tune and run.tune.best is not None:
        tags["amis.best_trial"] = str(run.tune.best)
    return tags


def _attach_texts(run: StoredRun, tracked: TrackedRun) -> None:
    names = [*(f"{part}.jsonl" for part in run.parts), CANDIDATES, REPORT, SPREADSHEET]
    files = [run.folder / name for name in names if (run.folder / name).exists()]

    def copy(folder: Path) -> None:
        for file in files:
            shutil.copy(file, folder)

    tracked.attach([(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in files], copy, "texts")
