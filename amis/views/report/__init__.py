"""`report.html` for people who read, with `results.csv` for those who filter and `junit.xml` for CI."""

from amis.store.files import write_atomically
from amis.store.stored import StoredRun
from amis.views.content import Report
from amis.views.report.junit import junit_xml
from amis.views.report.spreadsheet import results_csv

REPORT, SPREADSHEET, JUNIT = "report.html", "results.csv", "junit.xml"


def write_report(run: StoredRun, hide_witnesses: bool = False) -> Report:
    """With `hide_witnesses`, here or in the run's settings, no file holds anything that the target wrote."""
    from amis.views.report.page import render

    report = Report(run, hide_witnesses)
    write_atomically(run.folder / SPREADSHEET, results_csv(report))
    write_atomically(run.folder / JUNIT, junit_xml(report))
    write_atomically(run.folder / REPORT, render(report))
    return report
