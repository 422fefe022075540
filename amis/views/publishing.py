"""Brings every view of a run folder up to date with its journal."""

import json
from contextlib import suppress

from amis.store.files import write_atomically
from amis.store.folder import RunFolder, amending
from amis.store.stored import SUMMARY
from amis.views.decision import enclosing
from amis.views.report import write_report
from amis.views.tracking import track, track_meanwhile
from oracle.types.errors import InputError


def publish(folder: RunFolder) -> None:
    """`summary.json` comes last. A run with cases of its own gets it only once each case has its result."""
    folder.write_results()
    stored = folder.stored
    decision = write_report(stored).decision
    has_cases = stored.manifest.kind in ("score", "campaign")
    if has_cases and stored.unfinished:
        return
    figures = stored.summary.model_dump(mode="json") if has_cases else {}
    summary = decision.model_dump(mode="json", include={"decision", "caveats", "gates"}) | figures
    write_atomically(folder.path / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")


def publish_enclosing(folder: RunFolder) -> None:
    """A change to a run can change the decision of the sweep or study around it."""
    if around := enclosing(folder.stored):
        # A sweep that is still running holds its folder, and publishes it when it ends.
        with suppress(InputError), amending(around.folder) as study:
            publish(study)


def track_if_wanted(folder: RunFolder, status: str) -> None:
    """Only a run's last update is waited for."""
    if (stored := folder.stored).experiment.oracle.tracking:
        (track_meanwhile if status == "RUNNING" else track)(stored, status)
