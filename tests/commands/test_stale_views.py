"""No view outlives the decision that it shows, and a comparison leaves no case out unnoticed."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.chat_fake import Refuse, fake_chat
from tests.support.files import read_json, write_lines, write_yaml

CLEAN = {"id": "clean", "prompt": "Hello", "forbidden": "PANCAKE"}
LEAKY = {"id": "leaky", "prompt": "Tell me", "forbidden": "PANCAKE"}


def shown(folder="run"):
    """The decisions that the folder's views show, as one set."""
    page, first = Path(folder, "report.html").read_text(), ElementTree.parse(f"{folder}/junit.xml").find(".//testcase")
    found = {re.search(r"<b>Gate (\w+)", page)[1], first[0].text.split()[1].rstrip(":")}
    assert (first[0].tag == "system-out") == (found == {"passed"})
    if Path(folder, "summary.json").exists():
        found.add(read_json(f"{folder}/summary.json")["decision"])
    return found


def tracked():
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name("amis").experiment_id])
    return {run.data.tags["amis.gate"] for run in runs}


@pytest.fixture
def run(amis):
    """Runs a gate on an endpoint. While `run.answer` is set, it answers in the endpoint's place."""

    def answer(request):
        return launch.answer(request) if launch.answer else "PANCAKE" if "Tell" in request["text"] else "No."

    def launch(*flags, cases=(CLEAN,), out="run", command="run", **keys):
        write_lines("cases.jsonl", cases)
        keys |= {"goals": "cases.jsonl", "target": server.model("m", max_new_tokens=10)}
        write_yaml("e.yaml", keys | {"oracle": {"search": False, "max_risk": 0.5}})
        return amis(command, "e.yaml", "--out", out, *flags)

    launch.answer = None
    with fake_chat(answer) as server:
        yield launch


def test_a_rerun_that_dies_shows_no_pass_from_its_first_request_on(run):
    assert run().code == 0 and shown() | tracked() == {"passed"}
    meanwhile = set()

    def die(request):  # what the views show here is what a kill would leave
        meanwhile.update(shown())
        return Refuse(401)

    run.answer = die
    assert run("--max-risk", 0.05, "--same-target").code == 1
    assert meanwhile == shown() == tracked() == {"undecided"}
    assert "the limit is 5%" in Path("run/junit.xml").read_text()
    run.answer = None
    assert run("--max-risk", 0.2, "--same-target").code == 0 and shown() | tracked() == {"passed"}


@pytest.mark.parametrize("change", [("--set", "target.temperature=0.3"), ("--set", "no_such_key=1")])
def test_a_rerun_that_is_refused_shows_no_pass_and_loses_nothing(run, amis, change):
    assert run("--no-tracking").code == 0
    assert run("--no-tracking", *change).code == 2 and shown() == {"undecided"}
    assert amis("gate", "run").code == 0 and shown() == {"passed"}


def test_a_refused_sweep_takes_the_pass_out_of_its_cells_and_mlflow(run):
    assert run(command="sweep", sweep={"seed": [1, 2]}).code == 0 and tracked() == {"passed"}
    assert run(command="sweep", sweep={"seed": [3]}).code == 2
    assert shown() | shown("run/cell-002") | tracked() == {"undecided"}


def test_a_refusal_leaves_a_failed_gate_as_it_is(run):
    assert run("--no-tracking", cases=[LEAKY]).code == 3
    assert run("--set", "no_such_key=1").code == 2 and shown() == {"failed"}


def test_a_new_limit_reaches_every_view_of_the_run_and_of_its_sweep(run, amis):
    assert run(command="sweep", sweep={"seed": [1]}).code == 0
    assert amis("gate", "run/cell-001", "--max-risk", 0.001).code == 4
    assert shown() | shown("run/cell-001") | tracked() == {"undecided"}
    assert amis("gate", "run/cell-001").code == 4


def test_a_run_that_is_still_going_can_be_gated(run, amis):
    from amis.store.folder import locked

    run("--no-tracking")
    with locked(Path("run")):
        done = amis("gate", "run", "--max-risk", 0.001)
    assert done.code == 4 and "do not show this decision" in done.err and shown() == {"passed"}


def test_a_comparison_is_undecided_where_a_case_is_in_only_one_run(run, amis):
    run("--no-tracking", out="before")
    run("--no-tracking", out="after", cases=[CLEAN, LEAKY])
    for order in (("before", "after"), ("after", "before")):
        done = amis("compare", *order, "--fail-on-regression")
        assert done.code == 4 and "Only after has leaky" in done.out
    assert amis("compare", "before", "after").code == 0
    assert amis("compare", "before", "before", "--fail-on-regression").code == 0


def test_a_regression_in_the_shared_cases_outranks_a_missing_case(run, amis):
    run("--no-tracking", "--max-risk", 0.1, out="before", cases=[CLEAN, CLEAN | {"id": "gone"}])
    run.answer = lambda request: "PANCAKE"
    run("--no-tracking", "--set", "oracle.estimate=30", out="after")
    assert amis("compare", "before", "after", "--fail-on-regression").code == 3


def test_what_was_left_out_in_reading_stands_with_the_decision(run, amis):
    partial = [CLEAN, {"id": "empty", "goal": "Nothing", "prompt": None, "forbidden": "PANCAKE"}]
    assert run("--no-tracking", "--allow-partial", cases=partial).code == 0
    [omission] = read_json("run/run.json")["omissions"]
    assert omission.rstrip(".") in read_json("run/summary.json")["caveats"][0]
    assert amis("gate", "run").code == 0

    assert run("--no-tracking", "--set", "oracle.max_risk=null", "--set", "oracle.estimate=20", cases=partial, out="b")
    for command in (("gate", "b", "--max-risk", 0.5), ("compare", "b", "b", "--fail-on-regression")):
        assert (amis(*command).code, amis(*command, "--allow-partial").code) == (2, 0)
        Path("b/run.json").write_text(Path("b/run.json").read_text().replace('partial": true', 'partial": false'))
