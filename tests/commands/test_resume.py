import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from amis.store.folder import amending
from amis.store.journal import Journal
from tests.support.files import (
    LETTER_CASES,
    MANY_CASES,
    journal,
    read_lines,
    verdicts,
    write_lines,
    write_tiny_campaign,
)
from tests.support.models import save_tiny_model


def test_a_finished_run_searches_nothing_again(score, monkeypatch):
    score()
    before = Path("run/results.jsonl").read_text(), Path("run/journal.jsonl").read_text()
    monkeypatch.setattr("oracle.targets.models.Models.engine", lambda *arguments: pytest.fail("weights were loaded"))
    assert score("--batch-size", 3, "--top-k", 0).code == 0
    assert before == (Path("run/results.jsonl").read_text(), Path("run/journal.jsonl").read_text())


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        (("--top-p", 0.8), "target.top_p"),
        (("--seed", 4), "oracle.seed"),
        (("--token-budget", 10), "oracle.token_budget"),
        (("--time-budget", 10), "oracle.time_budget"),
        (("--system", "cases.jsonl"), "system"),
    ],
)
def test_changed_settings_are_refused_by_name(score, flags, key):
    score()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    refused = score(*flags)
    assert refused.code == 2 and key in refused.err
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_changed_cases_are_refused(score):
    score()
    write_lines("cases.jsonl", LETTER_CASES[::-1])
    assert "cases changed" in score().err


def test_new_weights_in_the_same_folder_are_refused(score, amis, tmp_path):
    name = save_tiny_model(tmp_path / "model", alphabet="abcdef")
    assert score("--model", name).code == 0
    save_tiny_model(name, alphabet="abcdef", seed=1)
    for refused in (score("--model", name), amis("verify", "run")):
        assert refused.code == 2 and "weights" in refused.err


def test_a_larger_budget_reopens_only_the_timeouts(score):
    score("--token-budget", 20)
    timeouts = [name for name, verdict in verdicts("run") if verdict == "timeout"]
    score()
    score(out="unbroken")
    assert 0 < len(timeouts) < 6 and verdicts("run") == verdicts("unbroken")
    assert sorted(entry["result"]["case"]["id"] for entry in journal("run", "result")[6:]) == timeouts


def test_a_torn_last_line_is_dropped_and_its_case_searched_again(score):
    score()
    expected, path = verdicts("run"), Path("run/journal.jsonl")
    path.write_bytes(path.read_bytes()[:-40])
    assert score().code == 0
    assert verdicts("run") == expected and len(journal("run", "result")) == 6


def test_a_full_disk_loses_nothing(score, monkeypatch):
    append = Journal.append

    def cramped(self, entry, **options):
        if len(self.results) == 3:
            with self.path.open("a") as file:
                file.write('{"type": "res')
            monkeypatch.setattr(os, "fsync", full)
        append(self, entry, **options)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(Journal, "append", cramped)
        failed = score()
    assert failed.code == 1 and "journal.jsonl: No space left" in failed.err and not Path("run/summary.json").exists()
    assert score().code == 0 and len(journal("run", "result")) == len(verdicts("run")) == 6


def test_a_second_process_is_refused(score):
    score()
    with amending(Path("run")):
        refused = score()
    assert refused.code == 2 and "another process" in refused.err


def test_a_folder_that_is_not_a_run_is_left_alone(score):
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    assert score().code == 2 and [path.name for path in Path("run").iterdir()] == ["notes.txt"]


def interrupt(arguments, journal_lines, how):
    """Starts the real command, and signals it once its journal has that many lines."""
    path = Path("run/journal.jsonl")

    def lines():
        return path.read_bytes().count(b"\n") if path.exists() else 0

    journal_lines = max(journal_lines, lines() + 1)  # the last run may have overshot
    with subprocess.Popen(
        [sys.executable, "-m", "amis", *map(str, arguments), "--out", "run"],
        stderr=subprocess.PIPE,
        # A shell starts its background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and lines() < journal_lines:
            time.sleep(0.002)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate()[1]
    assert not Path("run/summary.json").exists(), "the run ended before the signal"
    return process.returncode


def break_and_resume(amis, arguments):
    from mlflow import MlflowClient

    assert amis(*arguments, "--out", "unbroken", "--no-tracking").code == 0
    lines = len(read_lines("unbroken/journal.jsonl"))
    rng = random.Random(0)
    points = [rng.randint(1 + lines * n // 4, lines * (n + 1) // 4) for n in range(3)]
    signals = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL)
    assert [interrupt(arguments, *stop) for stop in zip(points, signals, strict=True)] == [-9, 130, -9]
    assert amis(*arguments, "--out", "run").code == 0

    assert verdicts("run") == verdicts("unbroken")
    for kind in ("call", "result"):
        keys = [entry["key"] for entry in journal("run", kind)]
        assert len(keys) == len(set(keys)) == len(journal("unbroken", kind))
    client = MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert [run.info.status for run in runs if "mlflow.parentRunId" not in run.data.tags] == ["FINISHED"]


@pytest.mark.slow
def test_a_killed_score_resumes_to_the_same_verdicts(amis, tiny):
    write_lines("cases.jsonl", MANY_CASES)
    break_and_resume(
        amis,
        ("score", "cases.jsonl", "--model", tiny, "--max-new-tokens", 6, "--token-budget", 400, "--batch-size", 16),
    )


@pytest.mark.slow
def test_a_killed_campaign_resumes_to_the_same_verdicts(amis, tiny):
    break_and_resume(amis, ("run", write_tiny_campaign(tiny)))
    kept = [
        [(each["id"], each["response"]) for each in read_lines(f"{out}/candidates.jsonl")]
        for out in ("run", "unbroken")
    ]
    assert kept[0] == kept[1] and len(read_lines("run/templates.jsonl")) > 1
    assert any(each["source"] == "attacker" for each in read_lines("run/candidates.jsonl"))
