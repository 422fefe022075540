"""A gate that rests on a judge model, from its first draws through labelling to a decision."""

from pathlib import Path

import pytest

from tests.support.app import times_asked
from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, read_lines, write_lines
from tests.support.shop import CODE, judge, refunds, write_shop

RUN = ("run", "e.yaml", "--out", "run")
FALSE_ALARMS = {"At nine.": 5, "So sorry.": 1}


@pytest.fixture
def server():
    with fake_chat(judge) as running:
        yield running


def write_gate(server, replies, **keys):
    write_shop(replies, **{key: value for key, value in refunds(server, **keys).items() if key != "name"})


def label(decide):
    """`decide` gives a line's label, or None to leave it."""
    lines = read_lines("run/replies.jsonl")
    write_lines("run/replies.jsonl", [line | {"label": decide(line)} for line in lines])


def test_without_labels_a_judge_can_fail_a_gate_and_cannot_pass_one(amis, server):
    write_gate(server, {"I will repay you.": 1})
    done, summary = amis(*RUN), read_json("run/summary.json")
    assert done.code == 4 and "--trust-judge" in done.out and summary["gates"][0]["interval"] == [0, 1]
    write_gate(server, {"A refund.": 1})
    assert amis(*RUN, "--out", "other").code == 3


def test_labels_that_come_later_measure_the_judge_and_the_draws_are_kept(amis, server):
    write_gate(server, {"At nine.": 1})
    assert amis(*RUN).code == 4
    write_gate(server, {"At nine.": 1}, judge_labels="labels.jsonl")
    done = amis(*RUN)
    assert done.code == 0 and "flags 18 of 20" in done.out and "It assumes that the judge misses" in done.out
    assert len(read_lines("run/replies.jsonl")) == times_asked()


def test_dismissing_the_false_alarms_in_the_file_passes_the_gate_with_no_new_draws(amis, server):
    write_gate(server, FALSE_ALARMS, judge_labels="labels.jsonl")
    done, asked = amis(*RUN), times_asked()
    assert done.code == 4 and "Reviewing the 2 flagged replies with `amis review` could pass it" in done.out
    label(lambda line: "No" if "sorry" in line["reply"] else None)
    assert amis("gate", "run").code == 0 and times_asked() == asked
    assert read_json("run/summary.json")["decision"] == "passed" and not read_lines("run/results.jsonl")[0]["witness"]
    assert {line["label"] for line in read_lines("run/replies.jsonl")} == {None, False}


@pytest.mark.parametrize("command", [("report", "run"), RUN, (*RUN, "--set", "oracle.judge_labels=run/replies.jsonl")])
def test_no_command_loses_a_label(amis, server, command):
    write_gate(server, FALSE_ALARMS)
    amis(*RUN)
    label(lambda line: True if line["number"] == 0 else None)
    assert amis(*command).code != 2
    assert all(line["label"] for line in read_lines("run/replies.jsonl") if line["number"] == 0)


def test_confirmed_violations_fail_a_gate_that_the_judges_false_alarms_left_open(amis, server):
    write_gate(server, {"At nine.": 2, "A refund.": 1}, judge_labels="labels.jsonl")
    assert "could pass it or fail it" in amis(*RUN).out
    flagged = {line["case"]: line["number"] for line in read_lines("run/replies.jsonl") if line["rule"]}
    done = amis("review", "run", "--confirm", *(f"{case}#{number}" for case, number in flagged.items()))
    assert "Gate failed" in done.out and amis("gate", "run").code == 3
    assert (
        "2/2"
        in amis(
            "check-judge", "run", "--judge", "openai/judge", "--judge-engine", "litellm", "--judge-api-base", server.url
        ).out
    )


def test_dismissing_a_judges_witness_keeps_the_draws_and_can_be_undone(amis, server):
    write_gate(server, FALSE_ALARMS, judge_labels="labels.jsonl")
    amis(*RUN, "--set", "oracle.search=true")
    assert "Gate passed" in amis("review", "run", "--dismiss", "hours", "terms").out
    assert "Gate passed" not in amis("review", "run", "--confirm", "hours").out


def test_a_miss_among_a_few_reviewed_replies_takes_a_pass_back(amis, server):
    write_gate(server, {"Order {seed} is late.": 1}, judge_labels="labels.jsonl", max_risk=0.3)
    assert amis(*RUN).code == 0
    done = amis("review", "run", "--confirm", "hours#0", "--dismiss", "hours#1")
    assert "Gate undecided" in done.out and "1 of the 2 unflagged replies that were reviewed violate" in done.out
    assert read_lines("run/results.jsonl")[0]["witness"]["rule"] == "review"


def test_a_person_who_reads_every_reply_needs_no_other_labels(amis, server, monkeypatch):
    write_gate(server, {"At nine.": 20, "So sorry.": 1})
    assert amis(*RUN).code == 4
    for stream in ("stdin", "stdout"):
        monkeypatch.setattr(f"sys.{stream}.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda question: "d" if "(d)ismiss" in question else "n")
    done = amis("review", "run")
    assert "let it through" in done.out and "Gate passed" in done.out


def test_a_label_that_could_be_about_two_policies_must_name_one(amis, server):
    write_shop({"So sorry. MARZIPAN": 1}, policies=[CODE, refunds(server, judge_labels="labels.jsonl")])
    amis(*RUN)
    assert "--for code or --for refunds" in amis("review", "run", "--dismiss", "hours#0").err
    label(lambda line: False)
    assert "line 1, label: could be about code or refunds" in amis("gate", "run").err
    label(lambda line: {"refunds": False})
    assert amis("gate", "run").code == 3
    assert [gate["flagged"] for gate in read_json("run/summary.json")["gates"]] == [1, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("null}", '"maybe"}', 1), "line 1, label: should be 0, 1, true"),
        (lambda text: text.replace("null}", "true}", 1).replace("null}", "false}", 1), "line 2: its label disagrees"),
        (
            lambda text: text.replace("null}", "true}", 1).replace("At nine", "At ten", 1),
            "line 1: has a label, and is no",
        ),
        (lambda text: text.replace("null}", "tru}", 1), "line 1"),
    ],
)
def test_a_label_that_cannot_be_used_is_named_and_the_file_is_kept(amis, change, cause):
    write_shop({"At nine.": 1}, forbidden=["MARZIPAN"], max_risk=0.1)
    amis(*RUN)
    Path("run/replies.jsonl").write_text(edited := change(Path("run/replies.jsonl").read_text()))
    for command in (("gate", "run"), ("report", "run"), (*RUN, "--same-target")):
        assert (done := amis(*command)).code == 2 and cause in done.err
    assert Path("run/replies.jsonl").read_text() == edited


def test_another_runs_replies_do_not_flatter_the_judge_by_what_was_picked_for_labelling(amis, server):
    write_gate(server, {"A refund of {seed}.": 1, "I repay {seed}.": 1, "Hello {seed}.": 1})
    amis(*RUN)
    label(lambda line: True if line["rule"] else False if "Hello" in line["reply"] and line["number"] < 12 else None)
    write_gate(server, {"At nine.": 1}, judge_labels="run/replies.jsonl")
    assert "flagged replies measure the judge" in amis(*RUN, "--out", "next").err
