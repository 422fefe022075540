"""The commands that show a stored run again: gate, report, log and ui."""

import logging
from argparse import Namespace

from amis.cli import exit_codes
from amis.cli.flags import given_keys
from amis.config.experiment import settings_from_flags
from amis.config.settings import ScoreSettings
from amis.store.folder import amending
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.gates import Gate, gates, worst
from amis.views.report import write_report
from amis.views.tracking import serve_ui, track
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)


def conclude(run: StoredRun, settings: ScoreSettings, shown: bool = False) -> int:
    """The exit code. A failed gate outranks errors, since no error could undo it; errors outrank an undecided one."""
    runs, decisions = _deciding_runs(run), []
    for each in runs:
        decisions += (own := gates(each, settings))
        if not shown:
            terminal.show_decisions(own, "" if each is run else f" for {each.folder.name}")
    if not runs and (settings.fail_above is not None or settings.max_risk):
        terminal.show_decisions(decisions := [Gate("undecided", "the study has no winner to hold against it")])
    if (outcome := worst(decisions)) == "failed":
        return exit_codes.GATE_FAILED
    if any(result.verdict == "error" for each in runs for results in each.parts.values() for result in results):
        return exit_codes.FAILED
    if outcome == "undecided":
        if not (settings.allow_undecided and all(each.may_be_allowed for each in decisions)):
            return exit_codes.GATE_UNDECIDED
        logger.warning("the gate is undecided, and passes only because of --allow-undecided")
    return exit_codes.DONE


def gate(arguments: Namespace) -> int:
    run, given = StoredRun.with_results(arguments.folder), given_keys(arguments)
    own = {f"oracle.{name}": getattr(run.experiment.oracle, name) for name in ("fail_above", "max_risk")}
    settings = settings_from_flags(given if given.keys() & own else own | given)
    if settings.fail_above is None and settings.max_risk is None:
        raise InputError(f"{arguments.folder}: the run has no gate of its own, so give --fail-above or --max-risk")
    return conclude(run, settings)


def report(arguments: Namespace) -> int:
    for path in (*(child.folder for child in StoredRun.load(arguments.folder).children()), arguments.folder):
        with amending(path) as folder:
            if given_keys(arguments):
                folder.keep_witnesses_hidden()
            folder.write_results()
            write_report(folder.stored, folder.stored.experiment.oracle.hide_witnesses)
    terminal.show(str(arguments.folder / "report.html"))
    return exit_codes.DONE


def log(arguments: Namespace) -> int:
    with amending(arguments.folder) as folder:
        runs = [folder.stored, *folder.stored.children()]
        logged = all(track(run, "FINISHED" if run.finished else "KILLED", patient=True) for run in runs)
    return exit_codes.DONE if logged else exit_codes.FAILED


def ui(arguments: Namespace) -> int:
    return serve_ui(arguments.port)


def _deciding_runs(run: StoredRun) -> list[StoredRun]:
    if run.manifest.kind == "tune":
        return [StoredRun.load(run.folder / run.tune.winner.folder)] if run.tune and run.tune.winner else []
    return run.children() if run.manifest.kind == "sweep" else [run]
