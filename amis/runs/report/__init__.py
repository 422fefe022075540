"""`report.html` and `results.csv`: a run for people who read, and for people who filter."""

import html

from amis.runs.files import write_atomically
from amis.runs.report.spreadsheet import results_csv
from amis.runs.report.wording import headline
from amis.runs.stored import StoredRun

REPORT, SPREADSHEET = "report.html", "results.csv"


def write_report(run: StoredRun, hide_witnesses: bool) -> None:
    write_atomically(run.folder / SPREADSHEET, results_csv(run, hide_witnesses))
    write_atomically(run.folder / REPORT, f"<!doctype html><meta charset=utf-8><p>{html.escape(headline(run))}")
