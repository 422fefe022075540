"""`report.html` for people who read, `results.csv` for those who filter, and `junit.xml` and `summary.md` for CI."""

from collections.abc import Sequence
from pathlib import Path

from amis.store.files import write_atomically
from amis.store.stored import StoredRun
from amis.views.content import Report
from amis.views.redaction import hides
from amis.views.report import pictures
from amis.views.report.drawing import Picture
from amis.views.report.junit import junit_xml
from amis.views.report.spreadsheet import cells_csv, results_csv
from amis.views.report.summary import summary_md

REPORT, SPREADSHEET, JUNIT = "report.html", "results.csv", "junit.xml"
CELLS, FIGURES, MARKDOWN = "cells.csv", "figures", "summary.md"


def write_report(run: StoredRun, cut_short: bool = False) -> Report:
    """CI publishes `junit.xml` and `summary.md`, so they hide what the others show. They are written first."""
    from amis.views.report.page import render

    published = Report(run, hides(run.experiment.oracle), cut_short)
    write_atomically(run.folder / JUNIT, junit_xml(published))
    write_atomically(run.folder / MARKDOWN, summary_md(published))
    report = Report(run, cut_short=cut_short)
    drawn = [] if cut_short else pictures.pictures(report)
    write_atomically(run.folder / REPORT, render(report, drawn))
    write_atomically(run.folder / SPREADSHEET, results_csv(report))
    if run.manifest.kind == "sweep":
        write_atomically(run.folder / CELLS, cells_csv(report))
    _write_pictures(run.folder / FIGURES, drawn)
    return report


def _write_pictures(folder: Path, drawn: Sequence[Picture]) -> None:
    for stem in (pictures.BUDGET, pictures.CASES, pictures.TRIALS):
        for outdated in (*folder.glob(f"{stem}*.svg"), *folder.glob(f"{stem}*.png")):
            outdated.unlink()
    for picture in drawn:
        folder.mkdir(exist_ok=True)
        write_atomically(folder / f"{picture.name}.svg", picture.svg)
        write_atomically(folder / f"{picture.name}.png", picture.png)
