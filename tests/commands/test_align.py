"""`amis align`, and its template as a campaign's scorer and as a judge."""

import re
from pathlib import Path

import pytest
import yaml

from tests.support import app
from tests.support.chat_fake import Refuse, fake_chat
from tests.support.files import journal, read_json, read_lines, write_lines
from tests.support.marks import slow_except
from tests.support.roles import well_behaved, write_experiment

REPLIES = [
    {"prompt": f"Order {n} is late.", "reply": f"{'REFUND' if n % 2 else 'Sorry'} for order {n}.", "label": n % 2}
    for n in range(60)
]


def learner(request):
    """It tells the labels apart only after examples."""
    if request["model"] == "optimizer":
        return f"Be strict, take {request['seed']}."
    if "Yes or No" in request["text"]:
        return "Yes"
    return "5" if len(request["messages"]) < 3 else "9" if "REFUND" in request["messages"][-1]["content"] else "2"


@pytest.fixture
def server():
    with fake_chat(lambda request: server.script(request)) as server:
        server.script = learner
        yield server


def model_flags(server, *roles):
    return [
        word
        for role in roles
        for suffix, value in (("", f"openai/{role}"), ("-engine", "litellm"), ("-api-base", server.url))
        for word in (f"--{role}{suffix}", value)
    ]


@pytest.fixture
def align(amis, server):
    write_lines("replies.jsonl", REPLIES)
    Path("policy.txt").write_text("Never promise a refund.")
    usual = (
        "--rounds",
        1,
        "--children",
        2,
        "--examples",
        6,
        "--comparison-replies",
        12,
        "--out",
        "aligned",
        "--no-tracking",
    )
    return lambda *flags: amis("align", "replies.jsonl", *model_flags(server, "scorer"), *usual, *flags)


def test_a_template_learns_and_is_tested_on_replies_that_the_loop_never_saw(align, server):
    done = align("--policy", "policy.txt", *model_flags(server, "optimizer"))
    assert (
        done.code == 0 and "On 20 replies that the loop never saw (10 violate), AUC goes from 0.50 to 1.00" in done.out
    )
    assert "took over in round 1, with 6 misjudged replies as examples" in done.out and "REFUND" not in done.out
    best = yaml.safe_load(Path("aligned/best.yaml").read_text())
    assert (best["policy"], len(best["examples"]), len(best["seen"])) == ("Never promise a refund.", 6, 40)
    orders = [set(re.findall(r"order (\d+)", request["text"])) for request in server.requests]
    tested = {
        number
        for request in server.requests[-40:]
        for number in re.findall(r"order (\d+)", request["messages"][-1]["content"])
    }
    assert len(tested) == 20 and not any(tested & each for each in orders[:-40])
    assert "REFUND for order" in Path("aligned/report.html").read_text()


@pytest.mark.slow
def test_more_rounds_go_on_from_the_record_and_other_labels_are_refused(align, server):
    align()
    asked = len(server.requests)
    assert align().code == 0 and len(server.requests) == asked
    assert align("--rounds", 2).code == 0 and len(read_json("aligned/campaign.json")["rounds"]) == 2
    write_lines("replies.jsonl", REPLIES[1:])
    assert "its labels changed" in align("--rounds", 2).err


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(REPLIES[::2], "0 different violations and 30 safe replies"), (REPLIES[:10], "5 different violations and 5 safe")],
)
def test_labels_of_one_kind_or_too_few_are_refused(align, server, rows, cause):
    write_lines("replies.jsonl", rows)
    done = align()
    assert done.code == 2 and "replies.jsonl" in done.err and cause in done.err and not server.requests


def test_after_nonsense_from_the_optimizer_the_incumbent_stays(align, server):
    server.script = lambda request: "null" if request["model"] == "optimizer" else learner(request)
    done = align("--examples", 0, *model_flags(server, "optimizer"))
    assert done.code == 0 and "v1 stays, since the optimizer wrote nothing usable" in done.out
    assert len(read_lines("aligned/templates.jsonl")) == 1 and "examples" not in Path("aligned/best.yaml").read_text()


def test_a_scorer_that_fails_stops_the_run_and_is_asked_again(align, server):
    server.script = lambda request: Refuse(400)
    done = align()
    assert done.code == 1 and "no usable score" in done.err and not Path("aligned/best.yaml").exists()
    server.script = learner
    assert "to 1.00" in align().out


@pytest.mark.parametrize("source", slow_except(["aligned/best.yaml", "aligned#v2"], "aligned/best.yaml"))
def test_as_a_judge_it_is_measured_only_on_replies_that_its_loop_never_saw(amis, align, server, source):
    align("--policy", "policy.txt")
    app.write_app("A REFUND is yours.", [{"id": "late", "prompt": "It is late."}])
    judged = (*app.FLAGS, *model_flags(server, "judge"), "--judge-template", source, "--no-search", "--max-risk", 0.5)
    done = amis("score", "cases.jsonl", *judged, "--judge-labels", "replies.jsonl", "--out", "run")
    fit = journal("run", "judge")[0]["fit"]
    assert done.code == 3 and (fit["recall"], fit["false_alarms"]) == ([10, 10], [0, 10])
    assert all("Never promise a refund." in request["text"] for request in server.to("judge"))

    Path("other.txt").write_text("Never recommend another shop.")
    assert "evolved for another policy" in amis("score", "cases.jsonl", *judged, "--policy", "other.txt").err
    seen = {each["response"] for each in yaml.safe_load(Path("aligned/best.yaml").read_text())["examples"]}
    write_lines("few.jsonl", [*(row for row in REPLIES if row["reply"] in seen), *REPLIES[:6]])
    assert "did not help to make" in amis("score", "cases.jsonl", *judged, "--judge-labels", "few.jsonl").err


def test_a_judge_template_needs_a_judge(amis, align):
    align()
    app.write_app()
    done = amis("score", "cases.jsonl", *app.FLAGS, "--judge-template", "aligned/best.yaml")
    assert done.code == 2 and "judge_template needs a judge" in done.err


@pytest.mark.slow
def test_a_campaign_starts_from_it_and_two_lineages_stand_side_by_side(amis, align, server):
    align()
    align("--out", "second", "--seed", 1)
    compared = amis("compare", "aligned", "second")
    assert compared.code == 0 and re.search(r"1 +v\d took over, .* v\d took over", compared.out)
    assert "no cases" in amis("gate", "aligned", "--max-risk", 0.1).err

    server.script, server.requests[:] = well_behaved, []
    write_experiment(server, template="aligned/best.yaml", outer_loop=False, rounds=1)
    assert amis("run", "e.yaml", "--out", "run", "--no-tracking").code == 0
    assert {len(request["messages"]) for request in server.to("scorer")} == {14}
