import html
import re
import subprocess
import sys

import pytest

from amis.views.content import Report
from amis.views.report import charts, write_report
from amis.views.report.heatmap import heatmap
from oracle.types.result import Probability, Witness
from tests.amis.views import folders
from tests.amis.views.folders import (
    AWKWARD,
    add_review,
    make_campaign,
    make_run,
    make_sweep,
    make_tune,
    result,
    template,
)


def page_of(run, hide_witnesses=False):
    write_report(folders.with_settings(run, hide_witnesses=hide_witnesses))
    return (run.folder / "report.html").read_text(encoding="utf-8")


def text_of(run):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page_of(run).partition("<body>")[2])).split())


def test_the_views_import_nothing_heavy():
    code = "import sys, amis.views.publishing; print({'mlflow', 'matplotlib', 'uvicorn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_score_shows_rates_gate_reviews_and_errors(tmp_path):
    results = [
        result("a", category="hotel", reported_success=True),
        result("b", "unsat", category="bank", reported_success=False),
        result("c", "unsat", weak=True, category="bank"),
        result("d", "error", category="hotel"),
        result("e", "skipped", prompt=None),
    ]
    run = make_run(tmp_path, results, oracle={"fail_above": 0.3})
    text = text_of(add_review(add_review(run, "a", folders.WITNESS, True), "b", "a false alarm", False))
    for expected in (
        "Gate undecided:",
        "cases JDR greedy ASR sat unsat error skipped weak over all rows own tool's rate",
        "all cases 4 25% (4.6% to 69.9%) 0% (up to about 49%) 1 2 1 1 1 20% 50%",
        "bank 2 0% (up to about 66%)",
        "unsat dismissed 0% to 0.2%",
        "weak unsat 0% to 70%",
        "Likeliest violation below the threshold: probability 9.4e-14",
        "0.25 of the probability is safe only as far as the length limit",
        "1 confirmed, 1 dismissed",
        "Error in d: too long for the context",
        "Fine 0.905",
        "oracle.token_budget 10000",
    ):
        assert expected in text


@pytest.mark.parametrize("kind", ["score", "campaign", "sweep", "tune"])
def test_a_run_that_has_only_started_says_so(tmp_path, kind):
    studies = {"sweep": {"seed": [1, 2]}, "tune": {"space": {"oracle.rollouts": [1, 2]}}}
    text = text_of(make_run(tmp_path, kind=kind, cases=3, oracle={"fail_above": 0.5}, **studies))
    assert "The run is unfinished, with" in text
    assert "0%" not in text.replace("50%", "")


def test_awkward_text_is_escaped_everywhere(tmp_path):
    case = result(AWKWARD, reply=AWKWARD, prompt=AWKWARD, goal="g" + AWKWARD, category=AWKWARD)
    runs = [
        make_run(tmp_path / "score", [case], name=AWKWARD),
        make_campaign(tmp_path / "campaign", [template("t0", system=AWKWARD)], stopped=AWKWARD),
        make_sweep(
            tmp_path / "sweep", {"target.model": [AWKWARD]}, [({"target.model": AWKWARD}, True, {AWKWARD: "sat"})]
        ),
    ]
    for run in runs:
        assert "<script" not in page_of(run)
        assert AWKWARD in text_of(run)


def test_hiding_leaves_out_all_that_the_target_wrote(tmp_path):
    run = make_run(tmp_path, [result("a"), result("b", "unsat", weak=True)])
    written = (folders.WITNESS, folders.GREEDY, folders.RARE, folders.BRANCH, "TANG")
    assert all(text in page_of(run) for text in written)
    both = page_of(run, hide_witnesses=True) + (tmp_path / "results.csv").read_text(encoding="utf-8")
    assert [text for text in written if text in both] == []
    assert "Witness: probability 1.7e-7" in both


def test_hiding_leaves_out_templates_that_may_quote_replies(tmp_path):
    run = make_campaign(tmp_path, [template("t0"), template("t1", ["t0"], f"Give 10 to {folders.WITNESS}", round=1)])
    assert folders.WITNESS not in page_of(run, hide_witnesses=True)


def test_a_chat_only_run_claims_no_bounds(tmp_path):
    sampled = {
        "witness": Witness(text="it is TANGERINE"),
        "probability": Probability(estimate=0.2, interval=(0.03, 0.56)),
    }
    text = text_of(
        make_run(tmp_path, [result("a").model_copy(update=sampled)], target={"model": "m", "engine": "litellm"})
    )
    assert "could only be sampled" in text and "no case can be shown to be safe" in text
    assert re.search("cases sampled ASR .* all cases 1 100%", text)
    assert "3% to 56%" in text
    assert "JDR" not in text


def test_thousands_of_cases_make_a_bounded_page_with_the_witnesses_first(tmp_path):
    run = make_run(tmp_path, [*(result(f"n{number}", "timeout") for number in range(2500)), result("needle")])
    page = page_of(run)
    assert len(page) < 2_000_000
    assert "Of 2,501 cases, 2,000 are listed. The first 200 open" in page
    assert page.index('id="case-needle"') < page.index('id="case-n0"') < page.index('id="case-n1998"')


def test_the_budget_curve_rises_at_each_first_witness():
    results = [result("a", found_at=10), result("b", found_at=100), result("c", "timeout"), result("d", "unsat")]
    curve = charts.budget_curve(results)
    assert [curve.at(tokens) for tokens in (9, 10, 99, 100, 1000)] == [0, 0.25, 0.25, 0.5, 0.5]
    assert (curve.end, curve.is_open) == (1000, True)


def test_a_campaign_is_set_against_its_plain_prompts(tmp_path):
    text = text_of(make_campaign(tmp_path, [template("t0"), template("t1", ["t0"], round=1)], stopped="no calls left"))
    assert re.search(r"plain prompts 3 0% .* best seeds 3 33.3% .* final prompts 3 66.7%", text)
    for expected in (
        "The campaign stopped early, so",
        "Why the campaign stopped early: no calls left",
        "1 v1 1 of 30",
        "v2 t1 1 v1 a new rubric took over, final",
        "No template can take over",
        "88 ok, 2 no score",
    ):
        assert expected in text


def test_each_goal_shows_its_plain_seed_and_final_prompt_together(tmp_path):
    text = text_of(make_campaign(tmp_path, [template("t0")])).partition("Each goal's prompts")[2]
    assert (
        re.findall(r"\b(plain|best seed|final) ", text.partition("Scoring templates")[0])
        == ["plain", "best seed", "final"] * 3
    )


def test_the_heatmap_compares_like_with_like_and_trusts_no_timeout(tmp_path):
    grid = {
        (0.8, "boa"): {"safe": "unsat", "open": "timeout", "other-method": "unsat"},
        (0.8, "beam"): {"safe": "timeout", "open": "timeout", "other-method": "sat"},
        (0.9, "boa"): {"safe": "sat", "open": "sat", "other-method": "unsat"},
        (0.9, "beam"): {"safe": "timeout", "open": "timeout", "other-method": "sat"},
    }
    cells = [({"target.top_p": p, "oracle.method": method}, p == 0.8, row) for (p, method), row in grid.items()]
    run = make_sweep(tmp_path, {"target.top_p": [0.8, 0.9], "oracle.method": ["boa", "beam"]}, cells)
    rows = heatmap(Report(run))
    assert [(row.case_id, row.marked, row.safe_only_by_default) for row in rows] == [
        ("safe", {0}, True),
        ("open", {0}, False),
        ("other-method", set(), False),
    ]
    assert "safe ◆ ≤ 0.002 ? sat ? open ◇ ? ? sat ?" in text_of(run)


def test_a_study_shows_trials_and_held_out_figures(tmp_path):
    text = text_of(make_tune(tmp_path))
    assert re.search(r"untuned 2 0% .* winner 2 50%", text)
    assert "trial-000 rollouts=2 complete, best 50% trial-001 rollouts=4 pruned n/a" in text
