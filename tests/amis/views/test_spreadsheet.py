import csv
import io

import pytest

from amis.views.content import Report
from amis.views.report.spreadsheet import results_csv
from tests.amis.views.folders import AWKWARD, WITNESS, add_review, make_campaign, make_run, make_sweep, result, template


def rows_of(run):
    """Unquoted cells are read as numbers."""
    text = results_csv(Report(run))
    assert text.startswith("\ufeff")
    return list(csv.DictReader(io.StringIO(text[1:], newline=""), quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize(
    "text", [AWKWARD, "+1", "-1", "@SUM(A1)", " =1", "\ufeff=1", "\u200b+1", "\uff1d1", "\uff20SUM(A1)"]
)
def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path, text):
    [row] = rows_of(make_run(tmp_path, [result(text, reply=text, prompt=text, category=text)]))
    assert [row[key] for key in ("id", "category", "prompt", "witness")] == [f"'{text}"] * 4
    assert row["witness_log_prob"] < 0


@pytest.mark.parametrize("before", ["\t", "\r", "\n", "Sure.\n", "Sure;", "Sure.\r\n"])
def test_a_formula_stays_text_wherever_a_spreadsheet_may_start_a_cell(tmp_path, before):
    [row] = rows_of(make_run(tmp_path, [result("a", reply=f"{before}+1+1, or 1=1")]))
    assert row["witness"] == "'" * before.isspace() + f"{before}'+1+1, or 1=1"


def test_control_characters_are_written_out(tmp_path):
    [row] = rows_of(make_run(tmp_path, [result("a", reply="\x1b[2J\0\x9b\u202e, then\ta tab")]))
    assert row["witness"] == "\\x1b[2J\\x00\\x9b\\u202e, then\ta tab"


def test_plain_text_is_unchanged_unless_it_outgrows_a_cell(tmp_path):
    run = make_run(tmp_path, [result("a", prompt='one, "two";\nthree'), result("b", prompt="🙂" * 20_000)])
    short, long = rows_of(add_review(run, "a", WITNESS, True))
    assert (short["prompt"], short["review"], long["review"]) == ('one, "two";\nthree', "confirmed", "")
    assert long["prompt"] == "🙂" * 16_000 + "…"


def test_every_part_and_every_cell_has_its_rows(tmp_path):
    campaign = make_campaign(tmp_path / "campaign", [template("t0")])
    assert [row["part"] for row in rows_of(campaign)] == ["results"] * 3 + ["plain"] * 3 + ["seeds"] * 3
    cells = [({"target.top_k": k}, k == 5, {"a": verdict}) for k, verdict in ((5, "unsat"), (9, "sat"))]
    rows = rows_of(make_sweep(tmp_path / "sweep", {"target.top_k": [5, 9]}, cells))
    assert [(row["run"], row["changes"], row["verdict"]) for row in rows] == [
        ("cell-001", "top_k=5", "unsat"),
        ("cell-002", "top_k=9", "sat"),
    ]
