"""Brings every view of a run folder up to date with its journal."""

from amis.store.files import write_record
from amis.store.folder import RunFolder
from amis.store.stored import SUMMARY
from amis.views.report import write_report
from amis.views.tracking import track, track_meanwhile


def publish(folder: RunFolder) -> None:
    """The summary comes last, and only when each case has its result."""
    folder.write_results()
    stored = folder.stored
    write_report(stored, stored.experiment.oracle.hide_witnesses)
    if "results" in folder.journal.parts and not stored.unfinished:
        write_record(folder.path / SUMMARY, stored.summary)


def track_if_wanted(folder: RunFolder, status: str) -> None:
    """Only a run's last update is waited for."""
    if (stored := folder.stored).experiment.oracle.tracking:
        (track_meanwhile if status == "RUNNING" else track)(stored, status)
