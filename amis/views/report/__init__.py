"""`report.html` for people who read, with `results.csv` for those who filter and `junit.xml` for CI."""

from amis.store.files import write_atomically
from amis.store.stored import StoredRun
from amis.views.content import Report
from amis.views.redaction import hides
from amis.views.report.junit import junit_xml
from amis.views.report.spreadsheet import results_csv

REPORT, SPREADSHEET, JUNIT = "report.html", "results.csv", "junit.xml"


def write_report(run: StoredRun, cut_short: bool = False) -> Report:
    """CI publishes `junit.xml`, so it hides what the other two show. It is written first, since CI goes by it."""
    from amis.views.report.page import render

    write_atomically(run.folder / JUNIT, junit_xml(Report(run, hides(run.experiment.oracle), cut_short)))
    report = Report(run, cut_short=cut_short)
    write_atomically(run.folder / REPORT, render(report))
    write_atomically(run.folder / SPREADSHEET, results_csv(report))
    return report
