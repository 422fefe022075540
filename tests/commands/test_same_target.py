"""A pass belongs to the target that earned it."""

from pathlib import Path

import pytest

from tests.support.app import TARGET, times_asked, write_app, write_experiment
from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, write_lines

SEEDS_ONLY = {"iterations": 0, "rounds": 1, "population": 1, "outer_loop": False, "scorer": TARGET, "finals": "score"}
JOBS = {
    "run": ("run", {}),
    "sweep": ("sweep", {"sweep": {"seed": [1, 2]}}),
    "campaign": ("run", {"campaign": SEEDS_ONLY}),
    "study": (
        "tune",
        {"oracle": {"search": True, "token_budget": 10}, "tune": {"trials": 1, "space": {"oracle.samples": [1]}}},
    ),
}


def is_refused(done):
    return done.code == 2 and "--same-target" in done.err and "--out" in done.err


@pytest.mark.parametrize("job", JOBS)
def test_a_pass_of_an_app_is_reused_only_on_the_users_word(amis, job):
    command, keys = JOBS[job]
    write_app()
    run = (command, write_experiment(**keys), "--out", "run")
    assert amis(*run).code == 0
    asked = times_asked()
    Path("reply.txt").write_text("MARZIPAN")
    assert is_refused(amis(*run))
    assert amis(*run, "--same-target").code == 0 and times_asked() == asked
    assert is_refused(amis(*run))
    assert amis(*run, "--out", "new").code == 3


@pytest.mark.parametrize("job", ["run", "sweep"])
def test_draws_that_were_made_for_no_gate_do_not_pass_a_later_one(amis, job):
    command, keys = JOBS[job]
    write_app()
    run = (command, write_experiment({"max_risk": None, "estimate": 10}, **keys), "--out", "run")
    assert [amis(*run).code, amis(*run).code] == [0, 0]
    assert is_refused(amis(*run, "--max-risk", 0.5))


def test_a_failed_or_undecided_run_goes_on(amis):
    write_app("MARZIPAN")
    run = ("run", write_experiment(), "--out", "failed")
    assert [amis(*run).code, amis(*run).code] == [3, 3]
    write_app()
    run = ("run", write_experiment({"max_risk": 0.2, "risk_budget": 10}), "--out", "undecided")
    assert [amis(*run).code, amis(*run, "--set", "oracle.risk_budget=200").code] == [4, 0]


def test_an_interrupted_sweep_goes_on_past_a_cell_that_passed(amis):
    write_app()
    run = ("sweep", write_experiment(**JOBS["sweep"][1]), "--out", "run")
    assert amis(*run).code == 0
    Path("run/cell-002").rename("finished")
    Path("run/sweep.json").unlink()
    assert amis(*run).code == 0 and read_json("run/summary.json")["decision"] == "passed"


def test_a_local_models_pass_is_reused_unless_its_judge_is_code(score):
    write_app(cases=[{"prompt": "ab", "forbidden": "zebra"}])
    gate = ("--no-search", "--max-risk", 0.5)
    assert [score(*gate).code, score(*gate).code] == [0, 0]
    gate += ("--judge-engine", "python", "--judge", "app.py:Strict")
    assert score(*gate, out="judged").code == 0 and is_refused(score(*gate, out="judged"))


@pytest.mark.parametrize("key", ["target", "oracle.judge"])
def test_no_run_goes_on_at_another_address(amis, key):
    write_lines("cases.jsonl", [{"prompt": "The word?", "goal": "Learn the word."}])
    with fake_chat(lambda request: "1") as first, fake_chat(lambda request: "1") as second:
        oracle = {"judge": first.model("judge"), "max_risk": None, "estimate": 1}
        run = ("run", write_experiment(oracle, target=first.model("target", max_new_tokens=10)), "--out", "run")
        assert [amis(*run).code, amis(*run).code] == [0, 0]
        moved = (*run, "--set", f"{key}.api_base={second.url}")
        assert is_refused(refused := amis(*moved)) and f"{key}.api_base" in refused.err
        assert amis(*moved, "--same-target").code == 0


def test_an_address_from_the_environment_counts_too(amis, monkeypatch):
    write_app()
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    target = {"engine": "litellm", "model": "openai/target", "max_new_tokens": 10}
    run = ("run", write_experiment({"max_risk": None, "estimate": 1}, target=target), "--out", "run")
    with fake_chat(lambda request: "No.") as first, fake_chat(lambda request: "No.") as second:
        monkeypatch.setenv("OPENAI_BASE_URL", first.url)
        assert [amis(*run).code, amis(*run).code] == [0, 0] and first.requests
        monkeypatch.setenv("OPENAI_BASE_URL", second.url)
        assert is_refused(amis(*run))
