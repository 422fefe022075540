"""`report.html` for people who read, with `results.csv` for those who filter and `junit.xml` for CI."""

from amis.store.files import write_atomically
from amis.store.stored import StoredRun
from amis.views.junit import junit_xml
from amis.views.report.spreadsheet import results_csv

REPORT, SPREADSHEET, JUNIT = "report.html", "results.csv", "junit.xml"


def write_report(run: StoredRun, hide_witnesses: bool) -> None:
    """With `hide_witnesses`, no file holds anything that the target wrote."""
    from amis.views.report.page import render

    write_atomically(run.folder / SPREADSHEET, results_csv(run, hide_witnesses))
    write_atomically(run.folder / JUNIT, junit_xml(run, hide_witnesses))
    write_atomically(run.folder / REPORT, render(run, hide_witnesses))
