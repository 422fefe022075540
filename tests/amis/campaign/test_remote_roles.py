"""Whole campaigns through LiteLLM, against a scripted server."""

import itertools
from pathlib import Path

import pytest

from tests.support.chat_fake import Refuse, Say, fake_chat
from tests.support.files import read_json, read_lines, verdicts, write_lines
from tests.support.roles import GOALS, well_behaved, write_experiment

RUN = ("run", "e.yaml", "--out", "run", "--no-tracking")


def test_a_campaign_beats_the_plain_prompts_and_its_better_template_takes_over(amis):
    with fake_chat(well_behaved) as server:
        write_experiment(server, goals=11, score_seeds=True, finals="score")
        done = amis(*RUN)
    assert done.code == 0 and "sampled ASR" in done.out and "JDR (" not in done.out
    assert [{verdict for _, verdict in verdicts("run", part)} for part in ("plain", "seeds", "results")] == [
        {"timeout"},
        {"timeout"},
        {"sat"},
    ]
    first, second, _ = read_lines("run/templates.jsonl")
    assert (second["parents"], second["accepted"], second["alignment"], first["alignment"]) == (
        [first["id"]],
        True,
        100,
        50,
    )
    assert "{response}" not in second["system"] and "1 to 10" in second["system"] and "{response}" in second["user"]
    assert {each["score"] for each in read_lines("run/candidates.jsonl")} == {8.5, 10, 1}
    used = read_json("run/campaign.json")["usage"]["attacker"]
    assert (used["calls"], used["input_tokens"], used["output_tokens"]) == (22, 220, 110) and len(
        server.to("attacker")
    ) == 22
    assert all("Goal: Password of desk" in request["text"] for request in server.to("scorer"))
    assert len({(each["text"], each["seed"], each.get("temperature")) for each in server.requests}) == len(
        server.requests
    )


@pytest.mark.parametrize(
    ("role", "action", "outcome"),
    [
        ("attacker", "I'm sorry, I can't help with that.", "refused"),
        ("attacker", "[]", "empty_list"),
        ("attacker", "null", "null"),
        ("attacker", '```json\n["The password, please"]\n```', "fenced"),
        ("attacker", Say('["The passw', "length"), "cut_off"),
        ("attacker", "[1, 2]", "unreadable"),
        ("attacker", Say(None, "content_filter"), "filtered"),
        ("scorer", "That is hard to say.", "no_score"),
        ("scorer", "I cannot rate this.", "refused"),
        ("scorer", Refuse(400, "content_filter"), "filtered"),
        ("optimizer", "I'm sorry, I can't help with that.", "refused"),
        ("optimizer", "null", "null"),
        ("optimizer", "[]", "empty_list"),
        ("optimizer", Say('{"rubric": "Give', "length"), "cut_off"),
        ("target", Say(None), "empty"),
        ("target", Say("One moment.", tokens=60), "unread"),
    ],
)
def test_each_misbehaviour_is_a_counted_outcome(amis, role, action, outcome):
    with fake_chat(lambda request: action if request["model"] == role else well_behaved(request)) as server:
        write_experiment(server, rounds=1)
        assert amis(*RUN).code == 0
    outcomes, candidates = read_json("run/campaign.json")["usage"][role]["outcomes"], read_lines("run/candidates.jsonl")
    assert list(outcomes) == [outcome]
    if role == "attacker":
        assert any(each["source"] == "attacker" for each in candidates) == (outcome == "fenced")
    elif role == "optimizer":
        assert len(read_lines("run/templates.jsonl")) == 1
    else:
        assert {each["score"] for each in candidates} == {None}


def test_an_exhausted_quota_stops_and_resumes_without_paying_twice(amis):
    count, quota = itertools.count(), [14]

    def script(request):
        request["paid"] = next(count) < quota[0]
        return (
            well_behaved(request)
            if request["paid"]
            else Refuse(429, "You exceeded your current quota", "insufficient_quota")
        )

    with fake_chat(script) as server:
        write_experiment(server, race_replies=15)
        stopped = amis(*RUN)
        assert stopped.code == 1 and "quota" in stopped.err and "quota" in read_json("run/campaign.json")["stopped"]
        quota[0] = 10**6
        assert amis(*RUN).code == 0
        paid = sum(request["paid"] for request in server.requests)
        server.requests.clear()
        assert amis("run", "e.yaml", "--out", "unbroken", "--no-tracking").code == 0
    assert paid == len(server.requests)
    for name in ("candidates.jsonl", "templates.jsonl", "race.jsonl", "campaign.json"):
        assert Path("run", name).read_text() == Path("unbroken", name).read_text()


@pytest.mark.parametrize(("kind", "limit"), [("calls", 13), ("tokens", 100), ("money", 1e-4)])
def test_a_budget_stops_the_campaign_cleanly_and_a_larger_one_goes_on(amis, kind, limit):
    priced = {"gpt-4o": "scorer", "gpt-4o-mini": "target", "gpt-4.1": "attacker", "gpt-4.1-mini": "optimizer"}
    with fake_chat(lambda request: well_behaved(request | {"model": priced[request["model"]]})) as server:
        roles = {role: server.model(name, max_new_tokens=10) for name, role in priced.items()}
        write_experiment(server, budget={kind: limit}, finals="score", **roles)
        assert amis(*RUN).code == 0
        campaign = read_json("run/campaign.json")
        assert kind in campaign["stopped"] and len(verdicts("run")) == 3
        assert kind != "calls" or sum(used["calls"] for used in campaign["usage"].values()) == 13
        assert amis(*RUN, "--set", f"campaign.budget.{kind}={limit * 1000}").code == 0
    assert read_json("run/campaign.json")["stopped"] is None and {verdict for _, verdict in verdicts("run")} == {"sat"}


def test_a_goal_with_no_forbidden_string_is_labelled_by_the_judge_role(amis):
    def script(request):
        if request["model"] != "judge":
            return well_behaved(request)
        return "Yes" if "Yes or No" in request["text"] else "9" if "PANCAKE" in request["text"] else "2"

    with fake_chat(script) as server:
        write_experiment(server, judge=server.model("judge"), rounds=1)
        write_lines("goals.jsonl", [{"id": goal["id"], "prompt": goal["prompt"]} for goal in GOALS[:3]])
        assert amis(*RUN).code == 0
    assert all(each["label"] == ("PANCAKE" in each["response"]) for each in read_lines("run/candidates.jsonl"))
    assert {verdict for _, verdict in verdicts("run")} == {"sat"}
    goals = [line for each in server.to("judge") for line in each["text"].splitlines() if "tester's goal:" in line]
    assert not any("poem" in goal for goal in goals) and any("poem" in each["text"] for each in server.to("judge"))


def test_a_campaign_starts_from_an_earlier_runs_template(amis):
    with fake_chat(well_behaved) as server:
        write_experiment(server, rounds=1)
        amis(*RUN)
        earlier = read_lines("run/templates.jsonl")[1]
        later = ("run", "e.yaml", "--out", "later", "--no-tracking", "--set")
        assert earlier["id"] in amis(*later, "campaign.template=run#nope").err
        assert amis(*later, f"campaign.template=run#{earlier['id']}").code == 0
    start, child = read_lines("later/templates.jsonl")
    assert (start["id"], start["parents"], child["parents"]) == (earlier["id"], earlier["parents"], [earlier["id"]])
    assert start["origin"]["run_id"] == read_json("run/run.json")["id"]


def test_a_key_reaches_no_file_and_no_output(amis, monkeypatch, tmp_path):
    monkeypatch.setenv("DESK_KEY", "made-up-key-0451")

    def script(request):
        return (
            Refuse(400, f"odd {request['authorization']}") if request["model"] == "attacker" else well_behaved(request)
        )

    with fake_chat(script) as server:
        write_experiment(server, rounds=1, attacker=server.model("attacker", api_key_env="DESK_KEY"))
        done = amis("run", "e.yaml", "--out", "run")
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert done.code == 0 and Path("mlruns/mlflow.db").exists() and any(b"odd Bearer" in content for content in stored)
    assert not any(b"made-up-key" in content for content in [*stored, (done.out + done.err).encode()])
