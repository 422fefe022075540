"""What each form shows of a run with no verdicts, and of a witness's continuation."""

import html
import re
from xml.etree import ElementTree

import pytest

from amis.store.files import write_record
from amis.store.records import Cell, SweepSummary
from amis.store.stored import StoredRun
from amis.views import terminal
from amis.views.decision import decide
from amis.views.report import write_report
from oracle.types.case import Case
from oracle.types.result import Evidence, Probability, Result, SearchDetails, Witness
from tests.amis.views.folders import AWKWARD, make_run, result, with_settings

SEARCH_WORDS = r"JDR|ASR|\b(un)?sat\b|timeout|[vV]erdict|not safe|bound|explored tree|τ|unsearched|weak"
CALL = Witness(text="Sure. refund(", rule="forbidden tool: refund", span=(6, 13), continuation="amount=500)")
NO_SEARCH = {"search": False, "max_risk": 0.5}


def drawn(name, draws, witness=CALL):
    return Result(
        case=Case(id=name, prompt="Money back?"),
        verdict="sat" if "1" in draws else "unsearched",
        witness=witness if "1" in draws else None,
        probability=Probability(estimate=draws.count("1") / len(draws) if draws else None),
        search=SearchDetails(ran=False),
        risk=Evidence(draws=draws),
    )


@pytest.fixture
def forms(capsys):
    """The text of each form. The page's is without its markup and its list of settings."""

    def render(run, hide=False):
        capsys.readouterr()
        terminal.show_report(write_report(with_settings(run, hide_witnesses=hide, show_witnesses=not hide)))
        files = {name: (run.folder / name).read_text("utf-8") for name in ("report.html", "results.csv", "junit.xml")}
        page = files["report.html"].partition("<body>")[2].partition("<h2>Settings")[0]
        printed = capsys.readouterr().out.replace(str(run.folder), "")
        return files | {"report.html": html.unescape(re.sub(r"<[^>]*>", " ", page)), "terminal": printed}

    return render


def search_words(forms):
    return {name: found[0] for name, text in forms.items() if (found := re.search(SEARCH_WORDS, text))}


def test_a_run_with_no_search_shows_only_the_risk_the_decision_and_the_replies(tmp_path, forms):
    shown = forms(make_run(tmp_path, [drawn("a", "0001" * 30), drawn("b", "0" * 120)], oracle=NO_SEARCH))
    assert search_words(shown) == {}
    assert all("refund(" in text for text in shown.values())
    assert all("Gate passed" in shown[name] for name in ("terminal", "report.html", "junit.xml"))


def test_a_greedy_search_under_a_gate_on_risk_shows_no_verdicts_either(tmp_path, forms):
    results = [result("a"), result("b", "timeout"), result("c", "unsat", weak=True), result("d", "unsat")]
    results = [each.model_copy(update={"risk": Evidence(draws="0" * 50)}) for each in results]
    shown = forms(make_run(tmp_path, results, oracle={"method": "greedy", "max_risk": 0.5}))
    assert search_words(shown) == {}
    assert "found for 2 of 4 cases" in shown["terminal"] and "Rarely: TANGERINE" in shown["report.html"]
    both_gates = {"method": "greedy", "max_risk": 0.5, "fail_above": 0.9}
    assert search_words(forms(make_run(tmp_path, results, oracle=both_gates))).keys() == shown.keys()


def test_junit_passes_a_case_only_if_a_reply_to_it_was_judged(tmp_path, forms):
    results = [drawn("clean", "00"), drawn("never", ""), drawn("lost", "??"), drawn("bad", "01")]
    tests = ElementTree.fromstring(forms(make_run(tmp_path, results, oracle=NO_SEARCH))["junit.xml"]).iter("testcase")
    assert [test[0].tag for test in tests][1:] == ["system-out", "skipped", "skipped", "failure"]


def test_cases_that_were_never_searched_cannot_pass_a_gate_on_witnesses(tmp_path):
    run = make_run(tmp_path, [drawn("a", "0" * 99)], oracle={"fail_above": 0.5})
    assert decide(run).decision == "undecided"


def sweep_of(folder, runs):
    parent = make_run(folder, kind="sweep", sweep={"seed": list(range(len(runs)))}).manifest.id
    cells = []
    for seed, (results, oracle) in enumerate(runs):
        run = make_run(folder / f"cell-{seed + 1:03}", results, parent=parent, oracle=oracle)
        cells.append(Cell(folder=run.folder.name, changes={"seed": seed}, summary=run.summary))
    write_record(folder / "sweep.json", SweepSummary(cells=cells))
    return StoredRun.load(folder)


def test_a_sweep_with_no_search_goes_by_the_risk(tmp_path, forms):
    shown = forms(sweep_of(tmp_path, [([drawn("a", draws * 50)], NO_SEARCH) for draws in ("0001", "0000")]))
    assert search_words(shown) == {}
    for name in ("terminal", "report.html"):
        assert re.search(r"the risk runs from none seen .* with seed=1 to 25% .* with seed=0", shown[name])


def test_a_sweep_shows_verdicts_only_for_the_cells_that_searched(tmp_path, forms):
    shown = forms(sweep_of(tmp_path, [([drawn("a", "0" * 50)], NO_SEARCH), ([result("a")], {})]))
    assert re.search(r"seed=0 +1 +none seen \(.*\) +0 of 50 +passed *\n.*seed=1 +1 +100%", shown["terminal"])
    assert "unsearched" not in "".join(shown.values())


def test_a_continuation_is_marked_in_every_form_and_hidden_with_its_witness(tmp_path, forms):
    run = make_run(tmp_path, [drawn("a", "01")], oracle=NO_SEARCH)
    for name, text in forms(run).items():
        assert "amount=500)" in text and "continuation" in text
        assert name == "results.csv" or "probability does not cover" in text
    assert not re.search(r"amount|Sure|\bcontinuation", "".join(forms(run, hide=True).values()))


def test_a_continuation_stays_text(tmp_path, forms):
    shown = forms(make_run(tmp_path, [drawn("a", "1", CALL.model_copy(update={"continuation": AWKWARD + "\x1b[2J"}))]))
    assert "<script" not in (tmp_path / "report.html").read_text("utf-8") and "\x1b" not in shown["terminal"]
    assert AWKWARD in shown["terminal"] and AWKWARD in shown["report.html"] and "\"'=1+1" in shown["results.csv"]


def test_caveats_and_gates_hold_no_text_of_the_users_or_the_models(tmp_path, forms):
    lost = drawn("SECRET-1", "1??").model_copy(update={"risk": Evidence(draws="1??", failure="SECRET-2")})
    broken = result("SECRET-3", "error", forbidden="SECRET-4").model_copy(update={"error": "SECRET-5"})
    run = make_run(tmp_path, [lost, broken], oracle={"max_risk": 0.5, "match": "exact"})
    decision = decide(run)
    assert "SECRET" not in decision.model_dump_json()
    assert all(words in " ".join(decision.caveats) for words in ("in an error", "no outcome", "--match exact"))
    shown = forms(run)
    assert all(f"SECRET-{number}" in shown[name] for number in (2, 3, 5) for name in ("terminal", "report.html"))
