"""The commands that run models: score, run, sweep and tune."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from amis.cli.flags import given_keys
from amis.cli.preparation import prepare
from amis.cli.stored import conclude
from amis.config.experiment import Draft
from amis.config.plan import make_plan
from amis.config.settings import Experiment
from amis.jobs import score as scoring
from amis.views.progress import say
from amis.workers import Workers, open_workers
from oracle.types.errors import InputError


def score(arguments: Namespace) -> int:
    draft = Draft({"name": arguments.file.stem or "score", "goals": arguments.file})
    return _score(arguments, draft.with_changes(given_keys(arguments)).build())


def _score(arguments: Namespace, experiment: Experiment) -> int:
    with _started(arguments, experiment) as (workers, out):
        done = scoring.score(make_plan(experiment), out, workers)
    return conclude(done)


def run(arguments: Namespace) -> int:
    from amis.jobs.campaign.run import run_campaign

    _, experiment = _load(arguments)
    if not experiment.campaign:
        say(f"{arguments.file} has no campaign, so the oracle runs on its prompts as they are")
        return _score(arguments, experiment)
    with _started(arguments, experiment) as (workers, out):
        done = run_campaign(make_plan(experiment), out, workers)
    return conclude(done)


def sweep(arguments: Namespace) -> int:
    from amis.jobs.sweep import run_sweep

    draft, experiment = _load(arguments, "sweep")
    with _started(arguments, experiment) as (workers, out):
        done = run_sweep(draft, out, workers)
    return conclude(done)


def tune(arguments: Namespace) -> int:
    from amis.jobs.tune import run_tune

    draft, experiment = _load(arguments, "tune")
    with _started(arguments, experiment) as (workers, out):
        done = run_tune(draft, out, workers)
    return conclude(done)


def _load(arguments: Namespace, section: str | None = None) -> tuple[Draft, Experiment]:
    draft = Draft.load(arguments.file, arguments.set).with_changes(given_keys(arguments))
    experiment = draft.build()
    if section and not getattr(experiment, section):
        raise InputError(f"{arguments.file}: it has no `{section}` section")
    return draft, experiment


@contextmanager
def _started(arguments: Namespace, experiment: Experiment) -> Iterator[tuple[Workers, Path]]:
    prepare(experiment)
    with open_workers(experiment.oracle) as workers, _folder(arguments, experiment) as out:
        yield workers, out


@contextmanager
def _folder(arguments: Namespace, experiment: Experiment) -> Iterator[Path]:
    """A new one is claimed by making it, since several runs can start in one second."""
    if arguments.out:
        yield arguments.out
        return
    name = re.sub(r"[^\w.-]+", "-", experiment.name).strip(".-")[:60] + f"-{datetime.now():%Y%m%d-%H%M%S}"
    is_first = not Path("runs").exists()
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir(parents=True)
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # only an empty one goes: the run was refused before it began
            path.rmdir()
            if is_first:
                path.parent.rmdir()
