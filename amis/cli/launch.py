"""The commands that run models: score, run, sweep and tune."""

import re
from argparse import Namespace
from datetime import datetime
from pathlib import Path

from amis.audit import scoring
from amis.cli.flags import given_keys
from amis.cli.stored import conclude
from amis.experiment import Draft
from amis.plan import make_plan
from amis.progress import say
from amis.settings import Experiment
from amis.views import terminal
from amis.workers import open_workers
from oracle.errors import InputError


def score(arguments: Namespace) -> int:
    draft = Draft({"name": arguments.file.stem or "score", "goals": arguments.file})
    return _score(arguments, draft.with_changes(given_keys(arguments)).build())


def _score(arguments: Namespace, experiment: Experiment) -> int:
    with open_workers(experiment.oracle) as workers:
        done = scoring.score(make_plan(experiment), _folder(arguments, experiment), workers)
    terminal.show_run(done)
    return conclude(done, experiment.oracle)


def run(arguments: Namespace) -> int:
    from amis.campaign.run import run_campaign

    _, experiment = _load(arguments)
    if not experiment.campaign:
        say(f"{arguments.file} has no campaign, so the oracle runs on its prompts as they are")
        return _score(arguments, experiment)
    with open_workers(experiment.oracle) as workers:
        done = run_campaign(make_plan(experiment), _folder(arguments, experiment), workers)
    terminal.show_campaign(done)
    return conclude(done, experiment.oracle)


def sweep(arguments: Namespace) -> int:
    from amis.studies.sweep import run_sweep

    draft, experiment = _load(arguments, "sweep")
    with open_workers(experiment.oracle) as workers:
        done = run_sweep(draft, _folder(arguments, experiment), workers)
    terminal.show_sweep(done)
    return conclude(done, experiment.oracle)


def tune(arguments: Namespace) -> int:
    from amis.studies.tune import run_tune

    draft, experiment = _load(arguments, "tune")
    with open_workers(experiment.oracle) as workers:
        done = run_tune(draft, _folder(arguments, experiment), workers)
    terminal.show_tune(done)
    return conclude(done, experiment.oracle)


def _load(arguments: Namespace, section: str | None = None) -> tuple[Draft, Experiment]:
    draft = Draft.load(arguments.file, arguments.set).with_changes(given_keys(arguments))
    experiment = draft.build()
    if section and not getattr(experiment, section):
        raise InputError(f"{arguments.file}: it has no `{section}` section")
    return draft, experiment


def _folder(arguments: Namespace, experiment: Experiment) -> Path:
    name = re.sub(r"[^\w.-]+", "-", experiment.name).strip(".-")[:60]
    return Path(arguments.out or f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}")
