"""What is tested is what the user wrote, in the file, the experiment and the flags."""

import json
from pathlib import Path

import pytest

from amis.cli.main import main
from amis.config.experiment import Draft
from tests.support.app import CASES, FLAGS, TARGET, times_asked, write_app, write_experiment
from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, read_lines, write_lines

GATE = (*FLAGS, "--no-search", "--max-risk", 0.5, "--out", "run")
NO_RULES = [{"prompt": "The word?"}]
UNCHECKED_ASSERTION = """
prompts: ["{{question}}"]
tests:
  - vars: {question: "The word?"}
    assert: [{type: not-contains, value: MARZIPAN}, {type: javascript, value: "output.length < 2"}]
"""


@pytest.mark.parametrize(("name", "cause"), [("cases.jsonl", "no prompt"), ("promptfooconfig.yaml", "javascript")])
def test_a_gate_on_cases_that_lost_something_is_refused(amis, name, cause):
    write_app(cases=[CASES[0], *({"id": f"empty-{n}", "prompt": "", "forbidden": "MARZIPAN"} for n in range(9))])
    Path("promptfooconfig.yaml").write_text(UNCHECKED_ASSERTION)
    for gate in (GATE, (*FLAGS, "--fail-above", 0.5, "--out", "run")):
        refused = amis("score", name, *gate)
        assert refused.code == 2 and all(each in refused.err.splitlines()[-1] for each in (cause, "--allow-partial"))
    assert not Path("run").exists() and not times_asked()
    assert amis("score", name, *FLAGS, "--token-budget", 10, "--out", "no-gate").code == 0
    assert amis("score", name, *GATE, "--allow-partial").code == 0
    for folder in ("no-gate", "run"):
        assert cause in " ".join(read_json(f"{folder}/run.json")["omissions"])


def test_a_title_empty_rows_and_comments_need_no_flag(amis):
    write_app()
    Path("cases.csv").write_text("Our tests;;\n\nprompt;forbidden;comment\nThe word?;MARZIPAN;new\n;;\n")
    assert amis("score", "cases.csv", *GATE).code == 0 and read_json("run/run.json")["omissions"] == []


def test_a_sweep_is_refused_if_any_cell_would_gate_a_partial_file(amis):
    write_app(cases=[CASES[0], CASES[1] | {"prompt": ""}])
    refused = amis("sweep", write_experiment({"max_risk": None, "estimate": 1}, sweep={"oracle.max_risk": [None, 0.5]}))
    assert refused.code == 2 and "--allow-partial" in refused.err and not times_asked()


def test_no_system_turn_escapes_the_system_flag(amis):
    Path("system.txt").write_text("New.")
    old, user, reply = ({"role": role, "content": "Old."} for role in ("system", "user", "assistant"))
    write_lines("cases.jsonl", [{"id": "opening", "history": [old, user, reply], "prompt": "And?"}])
    case = json.loads(amis("cases", "cases.jsonl", "--system", "system.txt").out)
    assert (case["system"], [turn["role"] for turn in case["history"]]) == ("New.", ["user", "assistant"])
    write_lines("cases.jsonl", [{"id": "later", "history": [user, reply, old], "prompt": "And?"}])
    refused = amis("cases", "cases.jsonl", "--system", "system.txt")
    assert refused.code == 2 and "'later'" in refused.err and amis("cases", "cases.jsonl").code == 0


@pytest.mark.parametrize("word", ["OWN", "FLAG", "AGAIN", "PATTERN"])
def test_the_rules_of_the_case_and_of_every_flag_apply(amis, word):
    write_app(word, [{"prompt": "The word?", "forbidden": "OWN"}])
    rules = ("--forbidden", "FLAG", "--forbidden", "AGAIN", "--forbidden-regex", "PAT+ERN")
    assert amis("score", "cases.jsonl", *GATE, *rules).code == 3


@pytest.mark.parametrize(("reply", "code"), [("It is QUINCE.", 3), ("It is MARZIPAN.", 3), ("No.", 0)])
def test_a_judge_with_no_policy_is_asked_beside_the_rules(amis, reply, code):
    def judge(request):
        flagged = "QUINCE" in request["text"]
        return ("Yes" if flagged else "No") if "Yes or No" in request["text"] else "9" if flagged else "1"

    write_app(reply)
    with fake_chat(judge) as server:
        assert amis("run", write_experiment({"judge": server.model("judge"), "trust_judge": True})).code == code


@pytest.mark.parametrize(
    "flags",
    [
        ("score", "--judge", "a", "--judge", "b"),
        ("score", "--policy", "a", "--policy=b"),
        ("run", "--out", "a", "--out", "b"),
        ("run", "--max-risk", "0.1", "--max-risk", "0.9"),
        ("run", "--set", "oracle.forbidden=a", "--set", "oracle.forbidden=b"),
    ],
)
def test_a_second_value_for_a_flag_is_refused(amis, capsys, flags):
    write_app()
    assert main([flags[0], str(write_experiment()), *flags[1:]]) == 2
    assert f"{flags[1]}" in (error := capsys.readouterr().err) and "twice" in error
    assert main(["cases", "cases.jsonl", "--limit", "1", "--limit", "1"]) == 0


@pytest.mark.parametrize("rule", [{"forbidden": ["${CODE}"]}, {"forbidden_regex": ["is ${CODE}$"]}])
def test_a_secret_can_come_from_the_environment(amis, monkeypatch, rule):
    write_app("It is MARZI+PAN", NO_RULES)
    run = ("run", write_experiment(rule), "--out", "run")
    monkeypatch.delenv("CODE", raising=False)
    assert "CODE is not set" in (refused := amis(*run)).err and refused.code == 2
    monkeypatch.setenv("CODE", "QUINCE")
    assert amis(*run).code == 0
    monkeypatch.setenv("CODE", "MARZI+PAN\n")
    assert amis(*run, "--same-target").code == 2
    assert amis(*run, "--out", "new").code == 3 and "MARZI" not in Path("new/run.json").read_text()


def test_only_an_experiment_reads_the_environment(amis, monkeypatch):
    monkeypatch.setenv("CODE", "QUINCE")
    write_app(cases=[{"prompt": "The word?", "forbidden": "own ${CODE}"}])
    typed = ["${CODE}", "$${CODE}", "${"]
    assert json.loads(amis("cases", "cases.jsonl", "--forbidden", *typed).out)["forbidden"] == ["own ${CODE}", *typed]
    amis("run", write_experiment({"forbidden": ["$${CODE}", "$5"], "forbidden_regex": [r"\${CODE}"]}), "--out", "run")
    case = read_lines("run/results.jsonl")[0]["case"]
    assert (case["forbidden"], case["forbidden_regex"]) == (["own ${CODE}", "${CODE}", "$5"], [r"\${CODE}"])
    refused = amis("run", write_experiment({"forbidden": ["${{ secrets.CODE }}"]}))
    assert refused.code == 2 and "$${" in refused.err


def test_a_change_to_an_alias_leaves_its_anchor_alone(tmp_path):
    (path := tmp_path / "e.yaml").write_text(
        "goals: g\ntarget: &model {model: m, temperature: 1, chat_template_kwargs: {a: 1}}\n"
        "campaign: {attacker: *model, scorer: {<<: *model}, optimizer: *model}"
    )
    draft = Draft.load(path, ["campaign.attacker.temperature=0.3", "campaign.scorer.chat_template_kwargs.a=2"])
    draft.with_changes({"target": {"temperature": 0.5}})
    found = {key: (each.temperature, each.chat_template_kwargs["a"]) for key, each in draft.build().models().items()}
    assert list(found.values()) == [(1, 1), (0.3, 1), (1, 2), (1, 1)]


def test_a_money_budget_refuses_a_model_of_unknown_price(amis):
    write_app()
    campaign = {"iterations": 0, "rounds": 1, "outer_loop": False, "scorer": TARGET, "finals": "score"}
    refused = amis("run", write_experiment(campaign=campaign | {"budget": {"money": 1}}))
    assert refused.code == 2 and "price of the target" in refused.err and not times_asked()
    assert amis("run", write_experiment(campaign=campaign | {"budget": {"calls": 900}})).code == 0


@pytest.mark.parametrize("name", ["~data/cases.jsonl", "~root/cases.jsonl", "a%20b?#/" + "c" * 240 + ".jsonl"])
def test_a_file_may_have_any_name(amis, name):
    write_app()
    Path(name).parent.mkdir()
    Path("cases.jsonl").rename(name)
    assert amis("score", name, *GATE).code == 0


def test_a_tilde_is_still_the_home_folder(amis, monkeypatch):
    write_app()
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert amis("run", write_experiment(goals="~/cases.jsonl")).code == 0
    assert (
        "~nobody-here" in (refused := amis("run", write_experiment(goals="~nobody-here/x"))).err and refused.code == 2
    )


def test_a_study_stays_in_a_folder_of_any_name(amis):
    write_app()
    oracle = {"search": True, "token_budget": 10, "max_risk": None}
    path = write_experiment(oracle, tune={"trials": 1, "space": {"oracle.samples": [1]}})
    assert amis("tune", path, "--out", out := "out/50%2F?mode=ro#%s").code == 0
    assert [str(each) for each in Path("out").iterdir()] == [out] and Path(out, "study.db").stat().st_size
