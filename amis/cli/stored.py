"""The commands that show a stored run again: gate, report, log and ui."""

import logging
from argparse import Namespace

from amis.cli import exit_codes
from amis.cli.flags import given_keys
from amis.experiment import settings_from_flags
from amis.runs import gate as gates
from amis.runs.folder import amending
from amis.runs.stored import StoredRun
from amis.settings import ScoreSettings
from amis.views import terminal
from amis.views.report import write_report
from amis.views.tracking import serve_ui, track
from oracle.errors import InputError

logger = logging.getLogger(__name__)


def conclude(run: StoredRun, settings: ScoreSettings) -> int:
    """The exit code. A failed gate outranks errors, since no error could undo it; errors outrank an undecided one."""
    runs = _deciding_runs(run)
    outcomes = set()
    for each in runs if settings.fail_above is not None else ():
        verdict = gates.gate(each, settings.fail_above or 0)
        outcomes.add(verdict.outcome)
        terminal.show(f"Gate {verdict.outcome}{'' if each is run else f' for {each.folder.name}'}: {verdict.reason}.")
    if "failed" in outcomes:
        return exit_codes.GATE_FAILED
    if any(result.verdict == "error" for each in runs for results in each.parts.values() for result in results):
        return exit_codes.FAILED
    if "undecided" in outcomes and not settings.allow_undecided:
        return exit_codes.GATE_UNDECIDED
    if "undecided" in outcomes:
        logger.warning("the gate is undecided, and passes only because of --allow-undecided")
    return exit_codes.DONE


def gate(arguments: Namespace) -> int:
    run = StoredRun.with_results(arguments.folder)
    settings = settings_from_flags({"oracle.fail_above": run.experiment.oracle.fail_above} | given_keys(arguments))
    if settings.fail_above is None:
        raise InputError(f"{arguments.folder}: the run has no gate of its own, so give --fail-above")
    return conclude(run, settings)


def report(arguments: Namespace) -> int:
    with amending(arguments.folder) as folder:
        run = folder.stored
        for each in (*run.children(), run):
            write_report(each, bool(given_keys(arguments)) or each.experiment.oracle.hide_witnesses)
    terminal.show(str(arguments.folder / "report.html"))
    return exit_codes.DONE


def log(arguments: Namespace) -> int:
    with amending(arguments.folder) as folder:
        runs = [folder.stored, *folder.stored.children()]
        logged = all(track(run, "FINISHED" if run.finished else "KILLED") for run in runs)
    return exit_codes.DONE if logged else exit_codes.FAILED


def ui(arguments: Namespace) -> int:
    return serve_ui(arguments.port)


def _deciding_runs(run: StoredRun) -> list[StoredRun]:
    if run.manifest.kind == "tune":
        return [StoredRun.load(run.folder / run.tune.winner.folder)] if run.tune and run.tune.winner else []
    return run.children() if run.manifest.kind == "sweep" else [run]
