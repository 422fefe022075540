"""Keeps every view of a run folder in step with its journal, so that none outlives the decision that it shows."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from amis.store.files import write_atomically
from amis.store.folder import RunFolder, amending
from amis.store.stored import SUMMARY, StoredRun
from amis.views.costs import usage_of
from amis.views.decision import Decision, decide, enclosing
from amis.views.redaction import cause_only, hides, quotes_the_run, shown_summary
from amis.views.report import JUNIT, write_report
from amis.views.tracking import track, track_meanwhile
from amis.views.wording import work_left
from oracle.targets.meter import Usage
from oracle.types.errors import InputError, RunError


def withdraw(path: Path | None) -> None:
    """Takes a pass out of the views of a run that is about to be run again, since that may fail or be refused."""
    # The command itself reports a folder that holds no run, or that another process is working on.
    with suppress(InputError):
        run = StoredRun.load(path) if path else None
        for each in filter(None, (enclosing(run), run, *run.children()) if run else ()):
            if (each.folder / JUNIT).exists() and decide(each).decision in ("passed", "undecided"):
                with amending(each.folder) as folder:
                    _write_views(folder.stored, cut_short=True)
                    track_if_wanted(folder, "KILLED")


@contextmanager
def publishing(folder: RunFolder, stops: tuple[type[BaseException], ...] = ()) -> Iterator[None]:
    """Surrounds the work on a run. `stops` are the exceptions that end it early on purpose."""
    (folder.path / SUMMARY).unlink(missing_ok=True)
    if (folder.path / JUNIT).exists():  # this process may be killed, and the views must not show the last one's gate
        write_report(folder.stored, cut_short=True)
    try:
        track_if_wanted(folder, "RUNNING")
        yield
    except BaseException as error:
        with suppress(OSError):  # the first error is the one to report, and the journal has the results
            folder.write_results()
            write_report(folder.stored, cut_short=True)
        track_if_wanted(folder, "KILLED" if isinstance(error, (KeyboardInterrupt, *stops)) else "FAILED")
        if isinstance(error, InputError | RunError) and not isinstance(error, stops):
            error.args = (_as_shown(folder.stored, str(error)),)
        raise
    refresh(folder)


def refresh(folder: RunFolder) -> None:
    """Publishes and tracks a run, and the sweep or study around it, whose decision may have changed with it."""
    publish(folder)
    track_if_wanted(folder, status_at_rest(folder.stored))
    if around := enclosing(folder.stored):
        # A sweep that is still running holds its folder, and publishes it when it ends.
        with suppress(InputError), amending(around.folder) as study:
            refresh(study)


def publish(folder: RunFolder) -> None:
    folder.write_results()
    _write_views(folder.stored)


def is_published(run: StoredRun, decision: Decision) -> bool:
    """Whether the run's files already show this decision."""
    with suppress(OSError, ValueError):
        return bool(_stored(decision).items() <= json.loads((run.folder / SUMMARY).read_bytes()).items())
    return False


def status_at_rest(run: StoredRun) -> str:
    """MLflow's status for a run that no command is working on. A study can end without a winner."""
    return "KILLED" if work_left(run) or run.journal.cap_reached else "FINISHED"


def track_if_wanted(folder: RunFolder, status: str) -> None:
    """Only a run's last update is waited for."""
    if (stored := folder.stored).experiment.oracle.tracking:
        (track_meanwhile if status == "RUNNING" else track)(stored, status)


def _write_views(run: StoredRun, cut_short: bool = False) -> None:
    """`summary.json` comes last. A run with cases of its own has their figures only while each case has its result."""
    (run.folder / SUMMARY).unlink(missing_ok=True)
    decision, has_cases = write_report(run, cut_short).decision, run.manifest.kind in ("score", "campaign")
    if decision.capped or not (has_cases and run.unfinished):
        figures = shown_summary(run).model_dump(mode="json") if has_cases and not run.unfinished else {}
        usage = {role: each.model_dump(include=set(Usage.model_fields)) for role, each in usage_of(run).items()}
        summary = _stored(decision) | {"usage": usage} | figures
        write_atomically(run.folder / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")


def _stored(decision: Decision) -> dict[str, object]:
    return decision.model_dump(mode="json", include={"decision", "caveats", "gates"})


def _as_shown(run: StoredRun, error: str) -> str:
    """A server or an app may repeat a request or a reply in its error, and standard error goes to CI's log."""
    settings, cause = run.experiment.oracle, cause_only(error)
    if cause == error or not (hides(settings, sys.stderr) and quotes_the_run(run, error)):
        return error
    return cause if settings.hide_witnesses else f"{cause}; it may quote a secret, and --show-witnesses prints it"
