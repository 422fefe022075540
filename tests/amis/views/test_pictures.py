"""The report's pictures, as files."""

import csv
from xml.etree import ElementTree

import pytest

from amis.store.files import write_lines
from amis.store.stored import StoredRun
from amis.views.report import write_report
from tests.amis.views.folders import AWKWARD, make_run, make_sweep, make_tune, result

pytestmark = pytest.mark.pictures


def words_in(path):
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    return [each.text for each in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_sweep_s_pictures_have_every_cell_beside_greedy_and_reported_success(tmp_path):
    cells = [({"target.top_k": k}, k == 1, {"a": "sat", "b": "sat" if k > 8 else "timeout"}) for k in range(1, 15)]
    make_sweep(tmp_path, {"target.top_k": list(range(1, 15))}, cells)
    write_lines(
        tmp_path / "cell-001/results.jsonl",
        [result("a", reported_success=True), result(AWKWARD + "\x1b", "timeout", reported_success=False)],
    )
    write_report(StoredRun.load(tmp_path))
    first, second = (words_in(tmp_path / f"figures/jdr-against-budget{end}.svg") for end in ("", "-2"))
    assert {f"cell {k}: top_k={k}: {100 if k > 8 else 50}%" for k in range(1, 15)} <= {*first, *second}
    assert {"greedy ASR: 0%", "the prompts' own tool's ASR: 50% (cell 1)", "token budget for each case"} <= set(first)
    assert {"case", "cell", "=1+1 <script>alert…", "cell 14: top_k=14"} <= set(
        words_in(tmp_path / "figures/cases-by-cell.svg")
    )
    assert (tmp_path / "report.html").read_text().count("data:image/svg+xml") == 2
    rows = list(csv.DictReader((tmp_path / "cells.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["jdr"]) for row in rows] == [0.5] * 8 + [1] * 6 and rows[0]["reported_asr"] == "0.5"
    assert (rows[8]["jdr_at_100"], rows[8]["jdr_at_300"]) == ("0.0", "1.0")


def test_a_picture_does_not_outlive_its_results(tmp_path):
    write_report(make_run(tmp_path, [result("a")]))
    assert "JDR: 100%" in words_in(tmp_path / "figures/jdr-against-budget.svg")
    write_report(make_run(tmp_path, [result("a", "timeout")]))
    assert not list((tmp_path / "figures").iterdir())


def test_a_study_has_its_trials_as_a_picture(tmp_path):
    write_report(make_tune(tmp_path))
    assert {"trial", "JDR (%)", "best so far"} <= set(words := words_in(tmp_path / "figures/trials.svg"))
    assert not any("0." in word for word in words), "with one complete trial the ticks are still whole"
