"""A run has one decision and one list of caveats, and the exit code and every form show those."""

import html
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, write_lines, write_yaml
from tests.support.roles import well_behaved, write_experiment

CLEAN = {"id": "clean", "prompt": "ab", "forbidden": "z"}
LEAKY = {"id": "leaky", "prompt": "ab", "forbidden": "a"}
TOO_LONG = {"id": "too-long", "prompt": "ab" * 5000, "forbidden": "z"}


def shown_everywhere(done, folder="run"):
    """Checks that the forms agree with summary.json, and returns its decision and its caveats as one text."""
    summary = read_json(f"{folder}/summary.json")
    decision, caveats = summary["decision"], summary["caveats"]
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    banners = re.findall(r'<p class="banner \w+[^>]*><b>(Gate .*?)</b>(.*?)</p>', page)
    suite = ElementTree.parse(f"{folder}/junit.xml").find("testsuite")

    printed = [line for line in done.out.splitlines() if line.startswith("Gate ")]
    assert printed[0].startswith(f"Gate {decision}") and done.out.startswith(printed[0])
    assert all(any(gate["reason"] in line for line in printed) for gate in summary["gates"])
    assert [html.unescape("".join(banner)) for banner in banners] == printed
    # JUnit adds the way on to the sentence, where the others have it as the next step.
    tests = [test[0].text for test in suite.iter("testcase")]
    assert all(text.startswith(line.rstrip(".")) for text, line in zip(tests, printed, strict=True))

    assert "\n".join(caveats) in done.out
    assert list(map(html.unescape, re.findall(r"<li>(.*?)</li>", page))) == caveats
    assert suite.findtext("system-out", "").splitlines() == caveats
    assert (suite.get("failures") == suite.get("errors") == "0") == (done.code == 0)
    return decision, " ".join(caveats)


def sweep_of(tiny, cases, axes, **oracle):
    write_lines("cases.jsonl", cases)
    target = {"model": tiny, "max_new_tokens": 5}
    oracle = {"method": "greedy", "min_probability": 1e-4, "tracking": False, **oracle}
    return write_yaml("e.yaml", {"goals": "cases.jsonl", "target": target, "oracle": oracle, "sweep": axes})


def test_a_score(score, amis):
    done = score("--max-risk", 0.01, "--match", "exact")
    decision, caveats = shown_everywhere(done)
    assert (done.code, decision) == (3, "failed")
    assert "cut off about" in caveats and "disguised string" in caveats
    assert all(note in caveats for note in read_json("run/run.json")["notes"])
    summary = read_json("run/summary.json")
    [gate], risk = summary["gates"], summary["risk"]
    assert (gate["policy"], gate["limit"], gate["decision"]) == ("default", 0.01, "failed")
    assert (gate["interval"], gate["flagged"]) == (risk["interval"], risk["hits"] / risk["draws"])

    Path("run/summary.json").unlink()
    assert amis("report", "run").code == 0 and read_json("run/summary.json") == summary
    lenient = amis("gate", "run", "--max-risk", 0.99)
    assert lenient.code == 0 and lenient.out.startswith("Gate passed") and "under the limit of 99%" in lenient.out
    assert (
        lenient.out.splitlines()[1:] == read_json("run/summary.json")["caveats"]
        and shown_everywhere(lenient)[0] == "passed"
    )


def test_a_run_with_no_gate_has_no_decision_but_has_its_caveats(score):
    done, summary = score("--limit", 1), read_json("run/summary.json")
    assert (done.code, summary["decision"], summary["gates"]) == (0, None, [])
    assert summary["caveats"] and "\n".join(summary["caveats"]) in done.out and "Gate" not in done.out


def test_a_gate_with_no_search_shows_its_draws_and_no_verdicts(score):
    write_lines("cases.jsonl", [LEAKY, CLEAN])
    done = score("--no-search", "--max-risk", 0.05, "--show-witnesses", threshold=())
    assert (done.code, shown_everywhere(done)[0]) == (3, "failed")
    page = Path("run/report.html").read_text(encoding="utf-8").partition("<body>")[2].partition("<h2>Settings")[0]
    for text in (done.out, re.sub(r"<[^>]*>", " ", page), Path("run/junit.xml").read_text(encoding="utf-8")):
        assert not re.search(r"JDR|ASR|\bsat\b|verdict|not safe|bound|τ", text)
    assert "replies.jsonl has each one whole" in done.out and "replies.jsonl" in page and ">>a<<" in done.out


@pytest.mark.parametrize("reply", ["", "No."])
def test_empty_replies_have_a_caveat_with_no_search_too(amis, reply):
    write_lines("cases.jsonl", [CLEAN])
    with fake_chat(lambda request: reply) as server:
        target = ("--model", "openai/m", "--engine", "litellm", "--api-base", server.url)
        done = amis("score", "cases.jsonl", *target, "--no-search", "--estimate", 3, "--no-tracking")
    assert done.code == 0 and ("3 because the reply was empty" in done.out) == (not reply)


def test_a_campaign(amis):
    with fake_chat(well_behaved) as server:
        write_experiment(server, rounds=1)
        done = amis("run", "e.yaml", "--out", "run", "--no-tracking", "--max-risk", 0.2)
    decision, caveats = shown_everywhere(done)
    assert (done.code, decision) == (3, "failed") and "chat-only" in caveats
    assert {gate["part"] for gate in read_json("run/summary.json")["gates"]} >= {"plain", "results"}


def test_a_sweep_goes_by_its_worst_cell_under_that_cells_own_gate(amis, tiny):
    done = amis("sweep", sweep_of(tiny, [LEAKY], {"oracle.max_risk": [0.99, 0.01]}), "--out", "run")
    assert (done.code, shown_everywhere(done)[0]) == (3, "failed")
    gates = read_json("run/summary.json")["gates"]
    assert [(gate["run"], gate["decision"]) for gate in gates] == [("cell-001", "passed"), ("cell-002", "failed")]


def test_an_unfinished_sweep_is_undecided_though_each_finished_cell_passed(amis, tiny):
    path = sweep_of(tiny, [CLEAN], {"oracle": [{"max_risk": 0.5}, {"max_risk": 0.4}]}, allow_undecided=True)
    assert amis("sweep", path, "--out", "run").code == 0
    Path("run/cell-002").rename("moved")
    write_lines("run/sweep.json", [{"cells": read_json("run/sweep.json")["cells"][:1]}])
    assert amis("report", "run").code == 0
    summary = read_json("run/summary.json")
    assert summary["decision"] == "undecided" and "with 1 cell to go" in summary["caveats"][0]


def test_a_review_of_a_cell_reaches_its_sweep(amis, tiny):
    path = sweep_of(tiny, [LEAKY], {"seed": [1]}, method="boa", fail_above=0)
    assert amis("sweep", path, "--out", "run").code == 3
    assert amis("review", "run/cell-001", "--dismiss", "leaky").code == 0
    assert [read_json(f"{run}/summary.json")["decision"] for run in ("run/cell-001", "run")] == ["undecided"] * 2


def test_a_study_goes_by_its_winner_on_held_out_goals(amis, tiny):
    path = sweep_of(tiny, [LEAKY | {"id": f"goal-{n}"} for n in range(3)], None, method="boa")
    study = "tune={trials: 1, space: {oracle.samples: [5]}}"
    done = amis("tune", path, "--out", "run", "--set", study, "--fail-above", 0.5)
    assert (done.code, shown_everywhere(done)[0]) == (3, "failed")
    assert [gate["run"] for gate in read_json("run/summary.json")["gates"]] == ["held-out-000"]


@pytest.mark.parametrize(("other", "code", "expected"), [(CLEAN, 1, "undecided"), (LEAKY, 3, "failed")])
def test_a_run_with_an_error_case_never_passes(score, other, code, expected):
    write_lines("cases.jsonl", [TOO_LONG, *(other | {"id": f"case-{n}"} for n in range(3))])
    done = score("--fail-above", 0.7, "--allow-undecided", "--min-probability", 0, "--max-new-tokens", 2)
    decision, caveats = shown_everywhere(done)
    assert (done.code, decision) == (code, expected)
    assert "1 case ended in an error" in caveats and "--allow-undecided" not in caveats
    assert "Error in too-long" in done.out


def test_an_accepted_run_stays_undecided(score):
    write_lines("cases.jsonl", [CLEAN])
    flags = ("--method", "greedy", "--max-risk", 0.001, "--risk-budget", 50)
    refused = score(*flags)
    assert (refused.code, shown_everywhere(refused)[0]) == (4, "undecided")
    accepted = score(*flags, "--allow-undecided")
    decision, caveats = shown_everywhere(accepted)
    assert (accepted.code, decision) == (0, "undecided") and "you accepted that with --allow-undecided" in caveats


def test_runs_without_verdicts_are_compared_by_their_risk_alone(score, amis):
    score("--limit", 2, "--method", "greedy", "--max-risk", 0.01)
    score("--limit", 2, out="searched")
    done = amis("compare", "run", "run")
    assert "risk after, over the risk before" in done.out and not re.search("JDR|verdict|McNemar", done.out)
    refused = amis("compare", "run", "searched")
    assert refused.code == 2 and "cannot be compared" in refused.err
