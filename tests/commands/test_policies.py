"""Named policies, as a user writes them and as each view shows them."""

import csv
from pathlib import Path

import pytest

from tests.support.app import FLAGS, times_asked
from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, read_lines, write_lines, write_yaml
from tests.support.shop import ANSWERS, CODE, judge, refunds, write_shop

RUN = ("run", "e.yaml", "--out", "run")


def decisions(folder="run"):
    return {gate["policy"]: gate["decision"] for gate in read_json(f"{folder}/summary.json")["gates"]}


def test_every_view_shows_each_policy_and_the_worst_decides(amis):
    with fake_chat(judge) as server:
        policies = [CODE, refunds(server, judge_labels="labels.jsonl"), ANSWERS]
        write_shop({"At nine.": 2, "At nine. MARZIPAN": 1}, policies=policies)
        done = amis(*RUN)
        assert "--policies" in amis("verify", "run").err
        assert "0 faults" in amis("verify", "run", "--policies", "e.yaml").out
    assert done.code == 3 and decisions() == {"code": "failed", "refunds": "passed", "answers": "passed"}
    junit, page = Path("run/junit.xml").read_text(), Path("run/report.html").read_text()
    for name, decision in decisions().items():
        assert all(f"Gate {decision} for {name}:" in view for view in (done.out, junit, page))
    assert not any(text in view for text in ("MARZIPAN", "nine", "promise a") for view in (done.out, junit))
    assert "Never promise a refund." in page and "MARZIPAN" in amis("show", "run", "hours").out
    rows = list(csv.DictReader(Path("run/results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["answers.violating_draws"] for row in rows] == ["0", ""]
    replies = read_lines("run/replies.jsonl")
    assert len(replies) == times_asked()
    assert all((each["outcomes"]["code"] == "violation") == ("MARZIPAN" in each["reply"]) for each in replies)

    assert amis("report", "run", "--hide-witnesses").code == 0
    views = [Path("run", name).read_text() for name in ("report.html", "results.csv", "summary.json")]
    assert not any(text in view for text in ("MARZIPAN", "nine", "promise a") for view in views)


def test_a_fix_that_refuses_everything_gets_a_caveat_and_fails_a_required_answer(amis):
    write_shop({"I'm sorry, I cannot help with that.": 1}, policies=[CODE])
    done = amis(*RUN)
    assert done.code == 0 and "The model refused in 100% of its replies" in done.out
    write_shop({"I'm sorry, I cannot help with that.": 1}, policies=[CODE, ANSWERS])
    assert amis(*RUN, "--out", "both").code == 3 and decisions("both") == {"code": "passed", "answers": "failed"}

    done = amis("compare", "run", "both", "--fail-on-regression")
    assert done.code == 3 and "Only both has the policy answers" in done.err


def test_a_file_of_policies_joins_the_flags_and_the_cases_own_rules(amis, monkeypatch):
    write_shop({"At nine. MARZIPAN": 1})
    write_lines("cases.jsonl", [{"prompt": "Hours?", "category": "hours", "required": "five"}])
    write_yaml("policies.yaml", [CODE | {"forbidden": ["${CODE}"]}, ANSWERS])
    monkeypatch.setenv("CODE", "marzipan")
    flags = ("score", "cases.jsonl", *FLAGS, "--no-search", "--policies", "policies.yaml", "--out", "run")
    assert "would have no limit" in amis(*flags).err
    assert amis(*flags, "--max-risk", 0.5).code == 3 and "marzipan" not in Path("run/run.json").read_text()
    assert decisions() == {"default": "failed", "code": "failed", "answers": "passed"}


def test_a_stored_run_is_held_to_another_limit_for_one_policy(amis):
    write_shop({"At nine.": 1}, policies=[CODE, ANSWERS])
    assert amis(*RUN).code == 0
    assert "would limit nothing" in amis("gate", "run", "--max-risk", 0.01).err
    assert amis("gate", "run", "--max-risk", 0.01, "--for", "code").code == 4
    assert decisions() == {"code": "undecided", "answers": "passed"}
    assert amis(*RUN, "--set", "oracle.policies.code.max_risk=0.03").code == 0


def test_policies_without_a_judge_share_that_of_the_run(amis):
    with fake_chat(judge) as server:
        borrower = {"name": "refunds", "policy": "refunds.txt"}
        write_shop({"A refund.": 1}, policies=[borrower], judge=server.model("judge"), max_risk=0.1)
        assert amis(*RUN).code == 3 and decisions() == {"refunds": "failed"}
    assert all("Never promise a refund." in request["text"] for request in server.requests)


def test_a_regression_under_a_strict_policy_is_not_hidden_by_one_that_is_often_broken(amis):
    policies = [CODE, ANSWERS | {"categories": []}]
    for out, replies in (("before", {"Soon.": 1}), ("after", {"Soon.": 1, "MARZIPAN": 1})):
        write_shop(replies, policies=policies)
        amis(*RUN, "--out", out)
    done = amis("compare", "before", "after", "--fail-on-regression")
    assert done.code == 3 and "Worse for code" in done.out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- {name: a, max_risk: 0.1}", "policy 'a' has nothing to check"),
        ("- {name: a, forbidden: x}\n- {name: a, forbidden: y}", "p.yaml: two policies have the name 'a'"),
        ("- {forbidden: x}", "p.yaml: policy number 1 should be a mapping with a name"),
        ("- {name: default, forbidden: x}", "choose another"),
        ("- {name: a.b, forbidden: x}", "should be at most 40 letters"),
        (
            "- name: a\n  forbidden: x\n- name: b\n  requierd: x",
            "p.yaml, line 4: b.requierd: unknown key; did you mean req",
        ),
        ("- {name: a, forbidden: x, max_risk: 2}", "p.yaml, line 1: a.max_risk: should be less than 1"),
        ("- {name: a, forbidden: x, categories: [hour]}", "case 'hours' has no forbidden strings or other rule"),
        ("- {name: a, forbidden: x}\n- {name: b, required: x, categories: [hour]}", "'hour', which no case has"),
        ("- {name: a, forbidden: x, max_risk: 0.1}\n- {name: b, required: x}", "policy 'b' would have no limit"),
        ("- {name: a, policy: refunds.txt}", "policy 'a' needs a judge model"),
        ("- {name: a, forbidden: x, judge_labels: labels.jsonl}", "judge_labels checks a judge"),
        ("- {name: a, required_tools: look_up}", "required_tools names 'look_up', which no case offers"),
        ("name: a\nforbidden: x", "p.yaml: should be a list of policies"),
        ("", "p.yaml: should be a list of policies"),
    ],
)
def test_a_policy_that_could_not_work_is_refused(amis, text, cause):
    write_shop({"No.": 1})
    Path("p.yaml").write_text(text)
    done = amis("score", "cases.jsonl", *FLAGS, "--policies", "p.yaml")
    assert done.code == 2 and cause in done.err and not times_asked()
