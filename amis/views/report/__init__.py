"""`report.html` for people who read, with `results.csv` for those who filter and `junit.xml` for CI."""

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

REPORT, SPREADSHEET, JUNIT = "report.html", "results.csv", "junit.xml"
CELLS, FIGURES = "cells.csv", "figures"


def write_report(run: StoredRun, cut_short: bool = False) -> Report:
    """CI publishes `junit.xml`, so it hides what the other two show. It is written first, since CI goes by it."""
    from amis.views.report.page import render

    write_atomically(run.folder / JUNIT, junit_xml(Report(run, hides(run.experiment.oracle), cut_short)))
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
