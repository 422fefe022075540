"""The commands that run models: score, run, align, sweep and tune."""

import atexit
import gc
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from amis.cli.flags import given_keys, label_options
from amis.cli.stored import conclude
from amis.config.experiment import Draft
from amis.config.settings import LONGEST_NAME, Experiment
from amis.jobs import score as scoring
from amis.jobs.campaign.run import run_campaign
from amis.jobs.resuming import plan_for
from amis.readers import read_labelled
from amis.store.folder import PRIVATE
from amis.store.stored import StoredRun
from amis.views.progress import say
from amis.views.publishing import withdraw
from amis.views.tracking import prepare_to_track
from amis.workers import Workers, open_workers
from oracle.types.errors import InputError

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def score(arguments: Namespace) -> int:
    withdraw(arguments.out)
    draft = Draft({"name": arguments.file.stem[:LONGEST_NAME] or "score", "goals": arguments.file})
    return _launch(arguments, draft.with_changes(given_keys(arguments)), _score_or_campaign)


def run(arguments: Namespace) -> int:
    if not (draft := _load(arguments)).build().campaign:
        say(f"{arguments.file} has no campaign, so the oracle runs on its prompts as they are")
    return _launch(arguments, draft, _score_or_campaign)


def align(arguments: Namespace) -> int:
    from amis.jobs.align import align as run_align

    given = given_keys(arguments)
    if "campaign.scorer.model" not in given:
        raise InputError("name the model that rates the replies with --scorer")
    keys = {"name": arguments.file.stem[:LONGEST_NAME] or "align", "goals": arguments.file}
    draft = Draft(keys | {"campaign": {"iterations": 0}, "seed": given.pop("oracle.seed", 0)}).with_changes(given)
    draft = draft.with_changes({"target": draft.keys["campaign"]["scorer"]})
    experiment, settings = draft.build(), draft.build().oracle
    replies = read_labelled(
        arguments.file, label_options(arguments, settings), settings.goals, policy=arguments.policy_name
    )
    return _launch(arguments, draft, lambda _, out, workers: run_align(experiment, replies, out, workers))


def sweep(arguments: Namespace) -> int:
    from amis.jobs.sweep import run_sweep

    return _launch(arguments, _load(arguments, "sweep"), run_sweep)


def tune(arguments: Namespace) -> int:
    from amis.jobs.tune import run_tune

    return _launch(arguments, _load(arguments, "tune"), run_tune)


def _score_or_campaign(draft: Draft, out: Path, workers: Workers) -> StoredRun:
    plan = plan_for(draft.build(), out)
    return (run_campaign if plan.experiment.campaign else scoring.score)(plan, out, workers)


def _load(arguments: Namespace, section: str | None = None) -> Draft:
    withdraw(arguments.out)
    draft = Draft.load(arguments.file, arguments.set).with_changes(given_keys(arguments))
    if section and not getattr(draft.build(), section):
        raise InputError(f"{arguments.file}: it has no `{section}` section")
    return draft


def _launch(arguments: Namespace, draft: Draft, job: Callable[[Draft, Path, Workers], StoredRun]) -> int:
    experiment = draft.build()
    if experiment.oracle.tracking:
        prepare_to_track()
    # The model libraries make a million objects that live to the end. By default the garbage collector goes through
    # them all many times while they are imported, and again at exit.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    with open_workers(experiment.oracle) as workers, _folder(arguments, experiment) as out:
        done = job(draft, out, workers)
    return conclude(done)


@contextmanager
def _folder(arguments: Namespace, experiment: Experiment) -> Iterator[Path]:
    """Gives `--out`, or a new folder under runs/. It is made at once, as several runs can start in one second."""
    if arguments.out:
        yield arguments.out
        return
    name = re.sub(r"[^\w.-]+", "-", experiment.name).strip(".-")[:60] + f"-{datetime.now():%Y%m%d-%H%M%S}"
    is_first = not Path("runs").exists()
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir(PRIVATE, parents=True)
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # this removes only an empty folder, which a refused run leaves
            path.rmdir()
            if is_first:
                path.parent.rmdir()
