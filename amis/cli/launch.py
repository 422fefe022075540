"""The commands that run models: score, run, align, sweep and tune."""

import atexit
import gc
from argparse import Namespace

from amis.cli import exit_codes
from amis.cli.flags import given_keys, label_options
from amis.cli.stored import conclude
from amis.config.experiment import Draft
from amis.config.settings import ALIGN_DEFAULTS, LONGEST_NAME
from amis.jobs import dry_run
from amis.jobs.launching import Job, launch, score_or_campaign
from amis.readers import read_labelled
from amis.store.records import Kind
from amis.views import terminal
from amis.views.costs import forecast_table
from amis.views.progress import say
from amis.views.publishing import withdraw
from oracle.types.errors import InputError

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def score(arguments: Namespace) -> int:
    _withdraw(arguments)
    draft = Draft({"name": arguments.file.stem[:LONGEST_NAME] or "score", "goals": arguments.file})
    return _launch(arguments, draft.with_changes(given_keys(arguments)), score_or_campaign, "score")


def run(arguments: Namespace) -> int:
    if not (draft := _load(arguments)).build().campaign:
        say(f"{arguments.file} has no campaign, so the oracle runs on its prompts as they are")
    return _launch(arguments, draft, score_or_campaign, "campaign" if draft.build().campaign else "score")


def align(arguments: Namespace) -> int:
    from amis.jobs import align as aligning

    given, file = given_keys(arguments), arguments.file
    if "campaign.scorer.model" not in given:
        raise InputError("name the model that rates the replies with --scorer")
    keys = {"name": file.stem[:LONGEST_NAME] or "align", "goals": file, "seed": given.pop("oracle.seed", 0)}
    draft = Draft(keys | {"campaign": ALIGN_DEFAULTS}).with_changes(given)
    draft = draft.with_changes({"target": draft.keys["campaign"]["scorer"]})
    settings = (experiment := draft.build()).oracle
    replies = read_labelled(file, label_options(arguments, settings), settings.goals, policy=arguments.policy_name)
    if arguments.dry_run:
        return _show(dry_run.of_align(aligning.prepare(experiment, replies), replies))
    return _launch(arguments, draft, lambda _, out, workers: aligning.align(experiment, replies, out, workers), "align")


def sweep(arguments: Namespace) -> int:
    from amis.jobs.sweep import run_sweep

    return _launch(arguments, _load(arguments, "sweep"), run_sweep, "sweep")


def tune(arguments: Namespace) -> int:
    from amis.jobs.tune import run_tune

    return _launch(arguments, _load(arguments, "tune"), run_tune, "tune")


def _load(arguments: Namespace, section: str | None = None) -> Draft:
    _withdraw(arguments)
    draft = Draft.load(arguments.file, arguments.set).with_changes(given_keys(arguments))
    if section and not getattr(draft.build(), section):
        raise InputError(f"{arguments.file}: it has no `{section}` section")
    return draft


def _withdraw(arguments: Namespace) -> None:
    if not arguments.dry_run:
        withdraw(arguments.out)


def _launch(arguments: Namespace, draft: Draft, job: Job, kind: Kind) -> int:
    if arguments.dry_run:
        return _show(dry_run.of_experiment(draft, kind, arguments.out))
    # The model libraries make a million objects that live to the end. By default the garbage collector goes through
    # them all many times while they are imported, and again at exit.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    return conclude(launch(job, draft, arguments.out))


def _show(forecast: dry_run.Forecast) -> int:
    terminal.show("This was a dry run: the inputs are in order, no model was asked, and nothing was written.", "")
    terminal.show_table(forecast_table(forecast.roles, forecast.settings))
    return exit_codes.DONE
