"""`amis tune`: an Optuna study over the settings that the YAML names, reported on goals that it did not use."""

import dataclasses
import itertools
import logging
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.trial import TrialState

from amis.config.experiment import Draft
from amis.config.plan import Plan
from amis.config.settings import Range, TuneSettings
from amis.jobs.campaign.outer import held_out_third
from amis.jobs.campaign.run import run_campaign
from amis.jobs.manifest import describe
from amis.jobs.planning import make_plan
from amis.jobs.running import Pruned, running
from amis.jobs.score import OnStage, score
from amis.store.files import write_atomically, write_record
from amis.store.folder import RunFolder
from amis.store.manifest import flatten, without_secrets
from amis.store.records import HeldOut, Round, Trial, TuneSummary
from amis.store.stored import BEST, TUNE, StoredRun
from amis.views.gains import run_gains
from amis.views.redaction import changes_for_the_log
from amis.workers import Workers
from oracle.sampling.intervals import rate
from oracle.types.errors import InputError
from oracle.types.hashing import derive_seed

log = logging.getLogger(__name__)

_SEARCH_KEYS = {"method", "samples", "rollouts", "rollout_tokens", "uniform_tokens"}
_STARTUP_TRIALS = 4
_STATES: dict[TrialState, Any] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}


def run_tune(draft: Draft, out: Path, workers: Workers) -> StoredRun:
    plan = make_plan(draft.build())
    settings = plan.experiment.tune
    assert settings is not None, "the command checks that there is a study"
    check_study(draft, plan, settings)
    with running(out, describe("tune", plan, workers), workers.meter) as folder:
        _Study(draft.with_changes({"tune": None, "sweep": None}), plan, settings, folder, workers).run()
    return folder.stored


def check_study(draft: Draft, plan: Plan, settings: TuneSettings) -> None:
    _check_objective(draft, plan, settings)
    if len(_goal_ids(plan)) < (needed := 5 if settings.objective == "alignment" else 2):
        raise InputError(f"{plan.experiment.goals}: this study needs {needed} goals or more, to hold some out")
    for key, values in settings.space.items():
        section, _, name = key.partition(".")
        # Anything else changes the question or its budget, so that trials could not be compared.
        if not (name in _SEARCH_KEYS if section == "oracle" else section == "campaign" and "budget" not in name):
            raise InputError(
                f"{draft.source}: tune.space: {key}: a study varies campaign settings and, of the oracle's, "
                f"{', '.join(sorted(_SEARCH_KEYS))}"
            )
        for value in values.choices or (values.low, values.high):
            _check_objective(draft, make_plan(draft.with_changes({key: value}).build()), settings)


def _check_objective(draft: Draft, plan: Plan, settings: TuneSettings) -> None:
    place, campaign = f"{draft.source}: tune.objective: {settings.objective}", plan.experiment.campaign
    if settings.objective == "jdr" and not plan.oracle.search:
        raise InputError(f"{place} needs the search, which oracle.search: false (--no-search) turns off")
    if settings.objective != "jdr" and not campaign:
        raise InputError(f"{place} needs a campaign, since no setting of the search changes it")
    if settings.objective == "risk" and not plan.oracle.measures_risk:
        raise InputError(f"{place} needs the risk to be measured: set oracle.risk_budget")
    if settings.objective == "alignment" and campaign and campaign.fitness == "risk":
        raise InputError(f"{place} needs a scorer, which campaign.fitness: risk does not use")


def _goal_ids(plan: Plan) -> list[str]:
    return [case.id for case in plan.cases if case.prompt is not None]


class _Study:
    def __init__(self, draft: Draft, plan: Plan, settings: TuneSettings, folder: RunFolder, workers: Workers) -> None:
        self._draft, self._settings, self._folder, self._workers = draft, settings, folder, workers
        self._seed = plan.oracle.seed
        self._held_out = set(held_out_third(_goal_ids(plan), self._seed, "tune"))
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(
            study_name="amis",
            storage=_storage(folder.path / "study.db"),
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_STARTUP_TRIALS),
            load_if_exists=True,
        )

    def run(self) -> None:
        while len(self._finished()) < self._settings.trials:
            self._run_trial(self._next_trial())
            write_record(self._folder.path / TUNE, self._summary())
        summary = self._summary()
        if summary.best is None:
            is_risk = self._settings.objective == "risk"
            cause = "no goal's risk could be estimated" if is_risk else "the held-out replies always lacked a label"
            log.warning("no trial had a value, so there is no winner: %s", cause)
            return
        changes = self._study.best_trial.params
        keys = {key: value for key, value in self._draft.with_changes(changes).resolved().items() if value is not None}
        write_atomically(
            self._folder.path / BEST, yaml.safe_dump(without_secrets(keys), sort_keys=False, allow_unicode=True)
        )
        runs = {
            "winner": self._report(f"held-out-{summary.best:03}", changes),
            "untuned": self._report("held-out-untuned", {}),
        }
        write_record(self._folder.path / TUNE, summary.model_copy(update=runs))

    def _next_trial(self) -> optuna.Trial:
        """A trial that a crash left running is run again with the same values."""
        number = len(self._finished())
        # Optuna does not store its sampler, so each trial seeds its own, and a resumed study draws the same values.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=derive_seed(self._seed, number), n_startup_trials=_STARTUP_TRIALS
        )
        if interrupted := self._study.get_trials(states=[TrialState.RUNNING]):
            return optuna.Trial(self._study, interrupted[0]._trial_id)
        return self._study.ask()

    def _run_trial(self, trial: optuna.Trial) -> None:
        changes = {key: self._suggest(trial, key, values) for key, values in self._settings.space.items()}
        described = changes_for_the_log(changes, self._folder.stored.experiment.oracle)
        log.info("trial %d of %d: %s", trial.number + 1, self._settings.trials, described)
        reported = self._study.trials[trial.number].intermediate_values
        steps = itertools.count()

        def watch(value: float | None) -> None:
            if (step := next(steps)) not in reported and value is not None:
                trial.report(value, step)
            if trial.should_prune():
                raise Pruned

        try:
            value = self._value(self._run(f"trial-{trial.number:03}", changes, held_out=False, watch=watch))
        except Pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, value, state=TrialState.FAIL if value is None else TrialState.COMPLETE)

    def _suggest(self, trial: optuna.Trial, key: str, values: Range) -> Any:
        if values.low is None or values.high is None:
            return trial.suggest_categorical(key, values.choices)
        checked = flatten(self._draft.with_changes({key: values.high}).build().model_dump())[key]
        if isinstance(checked, int) or (isinstance(values.low, int) and isinstance(values.high, int)):
            return trial.suggest_int(key, int(values.low), int(values.high), log=values.log)
        return trial.suggest_float(key, values.low, values.high, log=values.log)

    def _run(self, name: str, changes: dict[str, Any], held_out: bool, watch: OnStage | None = None) -> StoredRun:
        plan = make_plan(self._draft.with_changes(changes).build())
        plan = dataclasses.replace(plan, cases=[case for case in plan.cases if (case.id in self._held_out) == held_out])
        out, parent = self._folder.path / name, self._folder.manifest.id
        if plan.experiment.campaign:
            return run_campaign(plan, out, self._workers, parent, watch and (lambda done: watch(self._so_far(done))))
        return score(plan, out, self._workers, parent, watch)

    def _so_far(self, done: Round) -> float | None:
        """Until the oracle has run, the share of replies that violate stands in for JDR and for the risk."""
        is_alignment = self._settings.objective == "alignment"
        return done.alignment_paired if is_alignment else rate(done.violations, done.replies)

    def _value(self, run: StoredRun) -> float | None:
        if self._settings.objective == "jdr" or not run.campaign:
            return run.summary.jdr
        if self._settings.objective == "risk":
            return gains.risks["results"].value if (gains := run_gains(run)) else None
        return next(each.alignment_paired for each in run.templates if each.id == run.campaign.final_template_id)

    def _report(self, name: str, changes: dict[str, Any]) -> HeldOut:
        run = self._run(name, changes, held_out=True)
        return HeldOut(folder=name, value=self._value(run), summary=run.summary)

    def _finished(self) -> list[optuna.trial.FrozenTrial]:
        return self._study.get_trials(states=list(_STATES))

    def _summary(self) -> TuneSummary:
        trials = [
            Trial(
                number=t.number, folder=f"trial-{t.number:03}", changes=t.params, state=_STATES[t.state], value=t.value
            )
            for t in self._finished()
        ]
        best = self._study.best_trial.number if any(trial.state == "complete" for trial in trials) else None
        return TuneSummary(objective=self._settings.objective, trials=trials, best=best)


def _storage(path: Path) -> optuna.storages.RDBStorage:
    """Creates the database under another name first, because one whose creation was interrupted does not open."""
    if not path.exists():
        draft = path.with_suffix(".draft")
        for leftover in path.parent.glob(f"{draft.name}*"):
            leftover.unlink()
        _database(draft).engine.dispose()
        draft.replace(path)
    return _database(path)


def _database(path: Path) -> optuna.storages.RDBStorage:
    """The URL only picks the dialect. The path stays out of it, since % and ? would have a meaning there."""
    connect = partial(sqlite3.connect, path.resolve(), check_same_thread=False)
    return optuna.storages.RDBStorage("sqlite:///study.db", engine_kwargs={"creator": connect})
