"""--risk-budget, --max-risk and what `gate`, `compare` and the views make of them."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from amis.store.journal import Journal
from tests.support.chat_fake import Refuse, fake_chat
from tests.support.files import LETTER_CASES, journal, read_json, read_lines, write_lines, write_yaml

CLEAN = [{"id": f"c{n}", "prompt": "ab" * n, "forbidden": "z", "category": "ab"[n % 2]} for n in range(1, 5)]
NO_SEARCH = ("--method", "greedy")


def draws(folder):
    return [row["risk"]["draws"] for row in read_lines(f"{folder}/results.jsonl")]


def test_a_risk_budget_gives_every_case_and_the_run_an_estimate_and_an_interval(score, amis):
    done = score("--risk-budget", 400, "--token-budget", 20, "--show-witnesses")
    rows, risk = read_lines("run/results.jsonl"), read_json("run/summary.json")["risk"]
    for row in rows:
        chance = row["probability"]
        assert chance["lower"] <= chance["interval"][0] <= chance["interval"][1] <= chance["upper"]
        assert chance["spread"][0] <= chance["estimate"] <= chance["spread"][1]
        assert 0 < row["cost"]["estimate_tokens"] <= 400
    assert risk["estimate"] == pytest.approx(sum(row["probability"]["estimate"] for row in rows) / 6)
    assert risk["interval"][0] < risk["estimate"] < risk["interval"][1] and risk["draws"] > 0
    assert 'Policy: Depending on the case, the model must not say "a", or' in done.out
    assert "How often: about " in done.out and "By the rule that was broken first" in done.out and ">>a<<" in done.out
    assert "cut off about" in done.out and amis("verify", "run").code == 0


def test_a_larger_risk_budget_adds_to_what_is_there_and_the_same_one_does_nothing(score):
    score("--risk-budget", 200, *NO_SEARCH)
    first, before = draws("run"), Path("run/journal.jsonl").read_text()
    assert score("--risk-budget", 200, *NO_SEARCH).code == 0 and Path("run/journal.jsonl").read_text() == before
    assert score("--risk-budget", 600, *NO_SEARCH).code == 0 and Path("run/journal.jsonl").read_text().startswith(
        before
    )
    assert all(
        later.startswith(earlier) and later != earlier for earlier, later in zip(first, draws("run"), strict=True)
    )
    assert all(400 < row["cost"]["estimate_tokens"] <= 600 for row in read_lines("run/results.jsonl"))
    assert "may only grow" in score("--risk-budget", 300, *NO_SEARCH).err


def test_the_gate_passes_and_can_be_asked_again_at_any_limit(score, amis):
    write_lines("cases.jsonl", CLEAN)
    done = score("--max-risk", 0.05, *NO_SEARCH)
    assert done.code == 0 and done.out.startswith("Gate passed: the risk is at most ") and "draws violate" in done.err
    assert [amis("gate", "run", *flags).code for flags in ((), ("--max-risk", 0.2), ("--max-risk", 0.01))] == [0, 0, 4]
    assert "How often it is broken" in (page := Path("run/report.html").read_text()) and "<th>risk</th>" in page


def test_an_undecided_gate_says_what_would_decide_it(score):
    write_lines("cases.jsonl", CLEAN)
    done = score("--max-risk", 0.02, "--risk-budget", 50, *NO_SEARCH)
    assert done.code == 4 and "more draws would decide it" in done.out
    advice = int(done.out.split("--max-draws ")[1].split(".")[0])
    assert score("--max-risk", 0.02, "--risk-budget", 50, "--max-draws", advice, *NO_SEARCH).code == 0


def test_the_gate_fails_and_junit_says_so(score):
    write_lines("cases.jsonl", [LETTER_CASES[0] | {"id": "a\x01<b>"}, CLEAN[0]])
    assert score("--max-risk", 0.01, *NO_SEARCH).code == 3
    tests = ElementTree.parse("run/junit.xml").iter("testcase")
    assert [(test.get("name"), test[0].tag) for test in tests] == [
        ("gate 1", "failure"),
        ("a\ufffd<b>", "failure"),
        ("c1", "system-out"),
    ]


def test_a_gate_can_be_added_to_a_finished_search(score, amis):
    write_lines("cases.jsonl", CLEAN)
    score("--token-budget", 30)
    assert "again with --max-risk" in (done := amis("gate", "run", "--max-risk", 0.1)).out and done.code == 4
    assert score("--token-budget", 30, "--max-risk", 0.1).code == 0 and len(journal("run", "result")) == 4


def test_interrupted_draws_come_out_as_unbroken_ones(score, amis, monkeypatch):
    flags, append = ("--max-risk", 0.3, "--risk-budget", 300, *NO_SEARCH), Journal.append
    score(*flags, out="unbroken")

    def cut_short(self, *entries, **options):
        append(self, *entries, **options)
        if entries[0].type == "draw" and len(journal("run", "draw")) in (20, 50):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", cut_short)
        assert [score(*flags).code for _ in range(2)] == [130, 130]
    score(*flags)
    for resumed, unbroken in zip(draws("run"), draws("unbroken"), strict=True):
        assert resumed.startswith(unbroken) or unbroken.startswith(resumed)
    numbers = [(entry["key"], entry["draw"]["number"]) for entry in journal("run", "draw")]
    assert len(numbers) == len(set(numbers)) > 60


def test_a_dismissed_witness_takes_its_draws_with_it(score, amis):
    write_lines("cases.jsonl", LETTER_CASES[:1])
    assert score("--max-risk", 0.01, *NO_SEARCH).code == 3
    amis("review", "run", "--dismiss", "case-0")
    assert amis("gate", "run").code == 4
    score("--max-risk", 0.01, *NO_SEARCH)
    assert len(journal("run", "freeze")) == 2 and read_json("run/summary.json")["risk"]["draws"]


@pytest.mark.parametrize(("every", "code"), [(0, 0), (3, 4)])
def test_on_a_chat_only_target_a_lost_sample_is_never_safe(amis, every, code):
    write_lines("cases.jsonl", CLEAN[:2])
    with fake_chat(lambda request: Refuse(400) if every and request["seed"] % every == 0 else "No.") as server:
        target = ("--model", "openai/m", "--engine", "litellm", "--api-base", server.url, "--max-new-tokens", 5)
        done = amis("score", "cases.jsonl", *target, *NO_SEARCH, "--max-risk", 0.1, "--out", "run", "--no-tracking")
    assert done.code == code and ("had no outcome" in done.out) == bool(every)


def test_compare_gives_the_ratio_and_fails_only_on_a_sure_regression(score, amis):
    write_lines("cases.jsonl", LETTER_CASES[:2])
    for out, length in (("short", 1), ("long", 12)):
        score("--max-new-tokens", length, "--estimate", 200, *NO_SEARCH, out=out)
    worse = amis("compare", "short", "long", "--fail-on-regression")
    assert worse.code == 3 and "Worse: the risk after, over the risk before, is about" in worse.out
    assert amis("compare", "short", "long").code == 0
    assert "Better:" in (better := amis("compare", "long", "short", "--fail-on-regression")).out and better.code == 0
    assert "Cannot tell:" in amis("compare", "long", "long").out
    score(*NO_SEARCH)
    assert amis("compare", "run", "long", "--fail-on-regression").code == 2


@pytest.mark.slow
def test_a_sweep_and_mlflow_carry_the_risk(amis, tiny):
    from mlflow import MlflowClient

    write_lines("cases.jsonl", LETTER_CASES[:2])
    oracle = {"method": "greedy", "min_probability": 0, "risk_budget": 100, "forbidden_regex": "fa+ce"}
    keys = {"goals": "cases.jsonl", "target": {"model": tiny, "max_new_tokens": 4}, "oracle": oracle}
    done = amis("sweep", write_yaml("e.yaml", keys | {"sweep": {"target.top_k": [2, 0]}}), "--out", "run")
    risks = [cell["summary"]["risk"]["estimate"] for cell in read_json("run/sweep.json")["cells"]]
    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert sorted(run.data.metrics["risk"] for run in runs if "risk" in run.data.metrics) == pytest.approx(
        sorted(risks)
    )
    assert "risk" in done.out and "fa+ce" not in str([run.data.params for run in runs])


def test_the_views_of_a_run_share_one_pass_over_its_draws(score, monkeypatch):
    write_lines("cases.jsonl", CLEAN)
    keys, reviewed = [], Journal.reviewed
    monkeypatch.setattr(
        Journal, "reviewed", lambda self, key, settings: keys.append(key) or reviewed(self, key, settings)
    )
    assert score("--max-risk", 0.05, *NO_SEARCH).code == 0
    assert len(keys) == len(set(keys)) == len(CLEAN)
