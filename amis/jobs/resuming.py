"""Decides whether a command may go on with the run that its folder already holds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from amis.config.plan import Plan, picked
from amis.config.settings import Experiment, ScoreSettings
from amis.jobs.planning import make_plan
from amis.store.manifest import why_not_resumable
from amis.store.records import Manifest
from amis.store.replies import REPLIES
from amis.store.stored import MANIFEST, StoredRun
from amis.views.decision import decide, deciding_runs
from oracle.session import check_combination
from oracle.types.errors import InputError

_BUDGETS = ("token_budget", "judge_budget", "time_budget", "risk_budget")

CellSettings = Mapping[str, ScoreSettings]
"""The settings that a sweep's cells are about to run with, by their folders' names."""


def plan_for(experiment: Experiment, out: Path) -> Plan:
    """In a stored run, `--only` leaves the run its own cases and budgets, and gives the new budgets to some cases."""
    asked = experiment.oracle
    if not asked.only or not (out / MANIFEST).exists():
        return make_plan(experiment, out / REPLIES)
    stored = StoredRun.load(out).experiment.oracle
    kept = asked.model_copy(update={key: getattr(stored, key) for key in ("only", *_BUDGETS)})
    whole = make_plan(experiment.model_copy(update={"oracle": kept}), out / REPLIES)
    if asked.risk_budget and not whole.oracle.measures_risk:
        raise InputError(f"{out}: the run there has measured no risk, so give the first --risk-budget without --only")
    larger = whole.oracle.model_copy(update={key: getattr(asked, key) for key in _BUDGETS})
    cases = picked(whole.cases, asked.only, out)
    check_combination(experiment.target, larger, cases)
    return replace(whole, further=replace(whole, cases=cases, oracle=larger))


def resumed_manifest(old: StoredRun, manifest: Manifest, cells: CellSettings) -> Manifest:
    """Returns the manifest that the run goes on with. Raises InputError if it may not go on."""
    new = StoredRun(old.folder, manifest)
    if cause := why_not_resumable(old.manifest, manifest):
        raise InputError(f"{old.folder}: the run there cannot be resumed, as {cause}; choose another --out")
    if not new.experiment.oracle.same_target and (cause := _moved(old, new) or _reuses_a_pass(old, new, cells)):
        raise InputError(
            f"{old.folder}: {cause}. Choose a new --out to test it as it is now, or give --same-target if it has not "
            "changed"
        )
    kept = old.manifest.model_dump(include={"id", "created", "parent", "template_time", "judging"})
    manifest = manifest.model_copy(update=kept)
    return manifest.with_settings(hide_witnesses=True) if old.experiment.oracle.hide_witnesses else manifest


def _moved(old: StoredRun, new: StoredRun) -> str | None:
    before = old.experiment.deciding_models()
    for key, model in new.experiment.deciding_models().items():
        if model.api_base != before[key].api_base:
            return f"{key}.api_base was {before[key].api_base}, and the model at {model.api_base} may be another one"
    if old.manifest.address_variables != new.manifest.address_variables:
        return "a variable that ends in _API_BASE or _BASE_URL has changed, so another model may answer"
    return None


def _reuses_a_pass(old: StoredRun, new: StoredRun, cells: CellSettings) -> str | None:
    """A pass is reused if the run has passed, or if what it holds would pass this command's gate."""
    # The runs inside a sweep or a study go on whenever that does.
    if new.manifest.parent or not old.finished:
        return None
    runs = deciding_runs(old)
    models = [model for run in runs for model in run.experiment.deciding_models().values()]
    if not (unseen := next((model for model in models if model.chat_only or model.api_base), None)):
        return None
    decisions = {decide(run.with_gate(cells.get(run.folder.name, new.experiment.oracle))).decision for run in runs}
    if decisions - {None} != {"passed"} and decide(old).decision != "passed":
        return None
    return f"the run there already holds a pass, and amis cannot see whether {unseen.model} has changed since"
