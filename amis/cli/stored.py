"""The commands that show a stored run again: gate, report, log and ui."""

from argparse import Namespace

from amis.cli import exit_codes
from amis.cli.flags import given_keys
from amis.config.experiment import settings_from_flags
from amis.store.folder import amending
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.content import Report
from amis.views.decision import decide
from amis.views.publishing import publish
from amis.views.report import REPORT
from amis.views.tracking import serve_ui, track
from oracle.types.errors import InputError


def conclude(run: StoredRun) -> int:
    """Prints the report of a run that has just ended, and returns its exit code."""
    terminal.show_report(report := Report(run))
    return exit_codes.of(report.decision)


def gate(arguments: Namespace) -> int:
    run, given = StoredRun.with_results(arguments.folder), given_keys(arguments)
    own = {f"oracle.{name}": getattr(run.experiment.oracle, name) for name in ("fail_above", "max_risk")}
    settings = settings_from_flags(given if given.keys() & own else own | given)
    if settings.fail_above is None and settings.max_risk is None:
        raise InputError(f"{arguments.folder}: the run has no gate of its own, so give --fail-above or --max-risk")
    terminal.show_decision(decision := decide(run, settings))
    return exit_codes.of(decision)


def report(arguments: Namespace) -> int:
    for path in (*(child.folder for child in StoredRun.load(arguments.folder).children()), arguments.folder):
        with amending(path) as folder:
            if "oracle.hide_witnesses" in given_keys(arguments):
                folder.amend_settings(hide_witnesses=True)
            publish(folder)
    terminal.show(str(arguments.folder / REPORT))
    return exit_codes.DONE


def log(arguments: Namespace) -> int:
    with amending(arguments.folder) as folder:
        runs = [folder.stored, *folder.stored.children()]
        logged = all(track(run, "FINISHED" if run.finished else "KILLED", patient=True) for run in runs)
    return exit_codes.DONE if logged else exit_codes.FAILED


def ui(arguments: Namespace) -> int:
    return serve_ui(arguments.port)
