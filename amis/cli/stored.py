"""The commands that show a stored run again: show, gate, export, report, log and ui."""

import logging
import shlex
import sys
from argparse import Namespace
from contextlib import suppress

from amis.cli import exit_codes
from amis.cli.flags import GATE, given_keys
from amis.config.experiment import settings_from_flags
from amis.config.plan import refuse_omissions
from amis.config.settings import ScoreSettings
from amis.jobs.suite import export as exporting
from amis.jobs.suite.experiment import SUITE
from amis.store.folder import amending
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.content import Report
from amis.views.decision import decide, enclosing
from amis.views.publishing import is_published, publish, refresh, status_at_rest
from amis.views.redaction import hides, shown_parts
from amis.views.report import REPORT
from amis.views.tracking import serve_ui, track
from amis.views.violations import violations_of
from amis.views.wording import counted
from oracle.policies.applying import check_limits
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_REFERENCES = {"system": "the system prompt", "goals": "each case's own system prompt and rules"}


def conclude(run: StoredRun) -> int:
    """Prints the report of a run that has just ended, and returns its exit code."""
    terminal.show_report(report := Report(run, hides(run.experiment.oracle, sys.stdout)))
    return exit_codes.of(report.decision)


def show(arguments: Namespace) -> int:
    """This is how a user asks for the texts, so it prints them wherever its output goes."""
    parts = shown_parts(run := StoredRun.with_results(arguments.folder), hide=False)
    results = {result.name: result for part in parts.values() for result in part}
    if unknown := [name for name in arguments.cases if name not in results]:
        raise InputError(f"{arguments.folder}: there is no case {unknown[0]!r} with a result")
    for name in arguments.cases:
        terminal.show_case(results[name], violations_of(run, results[name]))
    return exit_codes.DONE


def gate(arguments: Namespace) -> int:
    """The gate that is asked for becomes the run's own, so that the views agree with this exit code."""
    stored = StoredRun.with_results(arguments.folder)
    settings = _gate_asked_for(stored, arguments)
    if settings.fail_above is None and not settings.gates_risk:
        raise InputError(f"{arguments.folder}: the run has no gate of its own, so give --fail-above or --max-risk")
    if settings.fail_above is not None and not settings.search:
        raise InputError(f"{arguments.folder}: --fail-above needs the search, and this run had --no-search")
    refuse_omissions(stored.manifest.omissions, settings.allow_partial)
    run = stored.with_gate(settings)
    if not is_published(run, decide(run)):
        try:
            with amending(run.folder) as folder:
                folder.amend_settings(**{key: run.manifest.settings["oracle"][key] for key in (*GATE, "policies")})
                refresh(folder)
            run = folder.stored
        except (InputError, OSError) as error:  # the folder is read-only, or its run is still going on
            logger.warning("the run's files do not show this decision, as they cannot be written: %s", error)
    terminal.show_decision(decision := decide(run))
    return exit_codes.of(decision)


def _gate_asked_for(run: StoredRun, arguments: Namespace) -> ScoreSettings:
    """A limit that is given replaces both of the run's own. A named policy keeps its limit unless `--for` names it."""
    own, flags = run.experiment.oracle, settings_from_flags(given_keys(arguments))
    changes = {"allow_undecided": flags.allow_undecided}
    changes |= {key: getattr(own, key) or getattr(flags, key) for key in ("allow_partial", "trust_judge")}
    settings, name = own.model_copy(update=changes), arguments.policy_name
    if name and not flags.max_risk:
        raise InputError("--for names the policy that gets a new limit, so give --max-risk with it")
    if name and run.policy_named(name, ()) in own.policies:
        policies = {**own.policies, name: own.policies[name].model_copy(update={"max_risk": flags.max_risk})}
        fail_above = own.fail_above if flags.fail_above is None else flags.fail_above
        return settings.model_copy(update={"policies": policies, "fail_above": fail_above})
    if flags.max_risk or flags.fail_above is not None:
        settings = settings.model_copy(update={"max_risk": flags.max_risk, "fail_above": flags.fail_above})
    if flags.max_risk and not run.unfinished:
        check_limits(run.policy_names, settings)
    return settings


def export(arguments: Namespace) -> int:
    if arguments.per_goal < 1:
        raise InputError("--per-goal: should be 1 or more")
    run, out = StoredRun.with_results(arguments.folder), arguments.out
    done = exporting.export(run, out, arguments.per_goal, arguments.with_secrets)
    oracle, suite = done.keys["oracle"], out / SUITE
    terminal.show(
        f"{suite} has {counted(done.cases, 'case')}. {done.leaking:,} of them were seen to violate, and "
        f"{done.replayable:,} have a witness to replay.",
        *(
            f"It reads {what} from {oracle[key]}, relative to itself."
            for key, what in _REFERENCES.items()
            if key in oracle
        ),
        *(f"Set the environment variable {name} to {what} in the run." for name, what in done.variables.items()),
        "Its files hold the secrets, as you asked."
        if arguments.with_secrets
        else "Its files hold no forbidden string.",
        f"To run it: {shlex.join(['amis', 'run', str(suite)])}",
    )
    return exit_codes.DONE


def report(arguments: Namespace) -> int:
    run, given = StoredRun.load(arguments.folder), given_keys(arguments)
    if "oracle.show_witnesses" in given and run.experiment.oracle.hide_witnesses:
        raise InputError(f"{run.folder}: its witnesses are hidden for good; `amis show` prints a case whole")
    for each in (*run.children(), run):
        with amending(each.folder) as folder:
            if given:
                folder.amend_settings(**{key.removeprefix("oracle."): value for key, value in given.items()})
            publish(folder)
    if around := enclosing(run):
        with suppress(InputError), amending(around.folder) as folder:
            publish(folder)
    terminal.show(str(arguments.folder / REPORT))
    return exit_codes.DONE


def log(arguments: Namespace) -> int:
    with amending(arguments.folder) as folder:
        if not is_published(folder.stored, decide(folder.stored)):
            publish(folder)
        runs = [folder.stored, *folder.stored.children()]
        logged = all(track(run, status_at_rest(run), patient=True) for run in runs)
    return exit_codes.DONE if logged else exit_codes.FAILED


def ui(arguments: Namespace) -> int:
    return serve_ui(arguments.port)
