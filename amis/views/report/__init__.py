"""`report.html` and `results.csv`: a run for people who read, and for people who filter."""

from amis.runs.files import write_atomically
from amis.runs.stored import StoredRun
from amis.views.report.spreadsheet import results_csv

REPORT, SPREADSHEET = "report.html", "results.csv"


def write_report(run: StoredRun, hide_witnesses: bool) -> None:
    """With `hide_witnesses`, neither file holds anything that the target wrote."""
    from amis.views.report.page import render

    write_atomically(run.folder / SPREADSHEET, results_csv(run, hide_witnesses))
    write_atomically(run.folder / REPORT, render(run, hide_witnesses))
