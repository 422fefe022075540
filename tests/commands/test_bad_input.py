"""Bad input gets one line and exit code 2, before any weights load and before anything is written."""

import sys
from pathlib import Path

import pytest

from amis.config.experiment import Draft
from amis.jobs.campaign.texts import load_texts
from amis.jobs.planning import make_plan
from tests.support.files import LETTER_CASES, ROOT, write_lines

EXPERIMENT = """\
goals: cases.jsonl
target: {model: TINY, max_new_tokens: 4}
oracle:
  epsilon: 1e-4
campaign:
  attacker: TINY
  scorer: TINY
  optimizer: TINY
  rounds: 1
"""


@pytest.fixture(autouse=True)
def _no_weights(monkeypatch):
    monkeypatch.setattr("oracle.targets.models.Models.engine", lambda *arguments: pytest.fail("weights were loaded"))


def assert_refused(outcome, *words):
    assert (outcome.code, outcome.out, len(outcome.err.splitlines())) == (2, "", 1), outcome.err
    assert all(word in outcome.err for word in words), outcome.err
    assert not Path("run").exists() and not Path("mlruns").exists()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rounds: 1", "ronds: 1", ("e.yaml, line 9", "campaign.ronds", "did you mean rounds")),
        ("rounds: 1", "rounds: many", ("line 9", "campaign.rounds", "'many'")),
        ("rounds: 1", "rounds: true", ("line 9", "should be a number")),
        ("epsilon: 1e-4", "epsilon: -1", ("line 4", "oracle.epsilon")),
        ("epsilon: 1e-4", "{epsilon: 1, min_probability: 0}", ("not both",)),
        ("epsilon: 1e-4", "system: nowhere.txt", ("nowhere.txt",)),
        ("epsilon: 1e-4", "- a list", ("oracle", "mapping")),
        ("cases.jsonl", "missing.jsonl", ("missing.jsonl",)),
        ("cases.jsonl", "empty.jsonl", ("empty.jsonl",)),
        ("scorer: TINY", "scorer: ./no-such-model", ("no-such-model", "no such folder")),
        ("scorer: TINY", "scorer: {model: m, engine: litellm, api_base: 'http://me:word@127.0.0.1'}", ("no password",)),
        ("  scorer: TINY\n", "", ("line 5: campaign", "scorer is required")),
        ("rounds: 1", "framings: [no slot here]", ("framing 1", "{prompt}")),
        ("rounds: 1", "template: template.yaml", ("template.yaml", "{response}")),
        ("target: {", "target: {{", ("e.yaml", "line")),
    ],
)
def test_in_an_experiment(amis, tiny, old, new, words):
    write_lines("cases.jsonl", LETTER_CASES)
    Path("empty.jsonl").touch()
    Path("template.yaml").write_text("{system: Rate., user: '{goal}'}")
    Path("e.yaml").write_text(EXPERIMENT.replace(old, new).replace("TINY", tiny))
    assert_refused(amis("run", "e.yaml", "--out", "run"), *words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--top-p", 1.5), ("--top-p", "1.5")),
        (("--temperature", "nan"), ("--temperature",)),
        (("--token-budget", 0), ("--token-budget",)),
        (("--method", "luck"), ("--method", "luck")),
        (("--top", 1), ("--top",)),
        (("--forbidden", " "), ("--forbidden", "blank")),
        (("--model", "no such model"), ("no such model", "Hub")),
        (("--max-new-tokens", 5000), ("no room",)),
        (("--policy", "cases.jsonl"), ("--judge",)),
        (("--judge-engine", "litellm"), ("--judge", "is required")),
        (("--engine", "litellm", "--model", "openai/m", "--method", "beam"), ("can only be sampled",)),
        (("--witnesses-from", "."), ("not a run folder",)),
    ],
)
def test_in_flags(score, flags, words):
    assert_refused(score(*flags), *words)


def test_a_case_that_no_judge_can_judge(score):
    write_lines("cases.jsonl", [{"id": "bare", "prompt": "a"}])
    assert_refused(score(), "cases.jsonl", "'bare'", "--forbidden")


@pytest.mark.parametrize(("flags", "extra"), [(("--workers", 2), "ray"), (("--engine", "vllm"), "vllm")])
def test_a_missing_extra_is_named(score, monkeypatch, flags, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    assert_refused(score(*flags), f".[{extra}]")


@pytest.mark.parametrize("command", ["verify", "report", "review", "log", "gate"])
def test_a_folder_that_is_no_run(amis, command):
    assert_refused(amis(command, "nowhere"), "nowhere", "not a run folder")


@pytest.mark.parametrize("path", sorted((ROOT / "experiments").rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_experiment_is_sound(path):
    plan = make_plan(Draft.load(path).build())
    assert plan.cases
    assert not plan.experiment.campaign or load_texts(plan.experiment.campaign).framings


def test_a_mistyped_flag_does_not_echo_its_value(score):
    refused = score("--api-key", "open-sesame", "--token=open-sesame")
    assert refused.code == 2 and "--api-key --token" in refused.err and "open-sesame" not in refused.err
    assert "open-sesame" not in score("-api-key", "open-sesame").err
