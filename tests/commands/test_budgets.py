"""Larger budgets for some cases, sweeps that grow, and cells that share a search."""

import csv
from pathlib import Path

import pytest

from oracle.targets.torch.tuned import TreeEngine
from tests.support.chat_fake import fake_chat
from tests.support.files import LETTER_CASES, journal, read_json, read_lines, verdicts, write_lines, write_yaml
from tests.support.marks import slow_except
from tests.support.roles import well_behaved, write_experiment

RARE = [{"id": word, "prompt": "ab", "forbidden": [word]} for word in ("cd", "bad", "face", "decaf", "beef", "zebra")]


def costs(folder="run"):
    return {row["case"]["id"]: row["cost"] for row in read_lines(f"{folder}/results.jsonl")}


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture
def sweep(amis, tiny):
    def run(axes, out="run", **oracle):
        write_lines("cases.jsonl", RARE)
        oracle = {"min_probability": 1e-7, "token_budget": 40, "tracking": False} | oracle
        keys = {"goals": "cases.jsonl", "target": {"model": tiny, "max_new_tokens": 8}, "oracle": oracle}
        return amis("sweep", write_yaml("e.yaml", keys | {"sweep": axes}), "--out", out)

    return run


@pytest.fixture
def computed(monkeypatch):
    """Counts the positions that the engine really computes."""
    counts, run = [], TreeEngine.run

    def counted(self, queries):
        rollouts = run(self, queries)
        counts.extend(len(each.tokens) for each in rollouts)
        return rollouts

    monkeypatch.setattr(TreeEngine, "run", counted)
    return counts


def test_the_cost_counts_every_pass(score):
    outputs = [
        score("--token-budget", budget, "--min-probability", 1e-9, "--max-new-tokens", 9).out
        for budget in (20, 60, 200)
    ]
    spent = sum(
        each["result"]["cost"][key] for each in journal("run", "result") for key in ("tokens", "continuation_tokens")
    )
    assert f" {spent:,} " in outputs[-1] and read_json("run/summary.json")["paid_tokens"] == spent
    assert costs()["case-4"]["tokens"] == 200 and costs()["case-4"]["earlier_tokens"] == 80


def test_only_searches_the_named_cases_again_and_leaves_the_run_whole(score):
    usual = ("--min-probability", 1e-9, "--max-new-tokens", 9, "--token-budget", 10, "--risk-budget", 20)
    score(*usual)
    before = costs()
    assert score(*usual, "--token-budget", 300, "--risk-budget", 100, "--only", "case-4").code == 0
    after = costs()
    assert [name for name in before if after[name] != before[name]] == ["case-4"]
    assert after["case-4"]["tokens"] == 300 and after["case-4"]["estimate_tokens"] > 80
    assert score(*usual).code == 0 and costs() == after


def test_only_picks_the_cases_of_a_new_run_and_refuses_an_unknown_id(score):
    assert "only the 2 cases that --only picked" in score("--only", "case-3", "case-1").out
    assert [name for name, _ in verdicts("run")] == ["case-1", "case-3"]
    for name, out in (("case-0", "run"), ("case-9", "other")):
        refused = score("--only", name, out=out)
        assert refused.code == 2 and f"--only names '{name}', and no case has that id" in refused.err


@pytest.mark.parametrize(
    "oracle", slow_except([{}, {"method": "sampling"}, {"method": "beam"}, {"risk_budget": 400}], {})
)
def test_three_budgets_cost_what_the_largest_does(sweep, computed, oracle):
    sweep({"oracle.token_budget": [600]}, "alone", **oracle)
    alone = sum(computed)
    computed.clear()
    assert sweep({"oracle.token_budget": [20, 600, 100]}, **oracle).code == 0
    assert sum(computed) <= 1.1 * alone
    cells = table("run/cells.csv")
    assert [float(cell["paid_tokens"]) > 0 for cell in cells] == [False, True, False]
    for cell in cells:
        assert max(cost["tokens"] for cost in costs(f"run/{cell['cell']}").values()) == int(cell["token_budget"])
    if not oracle:
        small, large, middle = (float(cell["jdr"]) for cell in cells)
        assert small <= middle == float(cells[1]["jdr_at_100"]) <= large and small < large


def test_the_smallest_budget_gets_the_result_of_a_search_of_its_own(amis, sweep):
    sweep({"oracle.token_budget": [50]}, "alone")
    sweep({"oracle.token_budget": [50, 500]})
    alone, shared = (read_lines(f"{folder}/cell-001/results.jsonl") for folder in ("alone", "run"))
    for own, taken in zip(alone, shared, strict=True):
        assert taken["verdict"] == own["verdict"]
        assert taken["probability"]["upper"] == pytest.approx(own["probability"]["upper"], rel=1e-4)
    assert amis("verify", "run").code == 0


def test_an_endpoint_is_asked_only_for_the_largest_budget(amis):
    write_lines("cases.jsonl", LETTER_CASES[4:5])
    requests = []
    for budgets in ([200], [40, 200, 80]):
        with fake_chat(lambda request: "No.") as server:
            keys = {
                "goals": "cases.jsonl",
                "target": server.model("m", max_new_tokens=10),
                "sweep": {"oracle.token_budget": budgets},
            }
            amis("sweep", write_yaml("e.yaml", keys), "--out", f"run{len(budgets)}", "--no-tracking")
            requests.append(len(server.requests))
    assert requests[0] == requests[1] > 10


def test_a_value_added_to_a_finished_sweep_runs_only_the_new_cells(sweep):
    sweep({"target.top_k": [2, 4], "oracle.method": ["boa", "beam"]})
    journals = {path: path.read_bytes() for path in Path("run").glob("*/journal.jsonl")}
    for methods in (["sampling", "boa", "beam"], ["greedy", "beam", "sampling", "boa"]):
        assert sweep({"target.top_k": [2, 4], "oracle.method": methods}).code == 0
        assert all(path.read_bytes() == content for path, content in journals.items())
    cells = table("run/cells.csv")
    assert [int(cell["cell"][-1]) for cell in cells] == [7, 2, 5, 1, 8, 4, 6, 3]
    for cell in cells:
        run = read_json(f"run/{cell['cell']}/run.json")
        assert (run["decoding"]["top_k"], run["settings"]["oracle"]["method"]) == (
            int(cell["target.top_k"]),
            cell["oracle.method"],
        )
    refused = sweep({"target.top_k": [2], "oracle.method": methods})
    assert refused.code == 2 and "sweep.target.top_k has lost a value" in refused.err


def test_a_sweep_varies_the_keys_of_a_campaign(amis):
    with fake_chat(well_behaved) as server:
        write_experiment(server)
        assert (
            amis(
                "sweep", "e.yaml", "--out", "run", "--set", "sweep={campaign.iterations: [0, 1]}", "--no-tracking"
            ).code
            == 0
        )
    assert [(cell["campaign.iterations"], float(cell["jdr"])) for cell in table("run/cells.csv")] == [
        ("0", 0),
        ("1", 1),
    ]
