import json
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.files import LETTER_CASES, ROOT, read_json, read_lines, verdicts, write_lines
from tests.support.independent import replayed_witnesses
from tests.support.models import SMOL


def test_a_run_folder_has_the_documented_shape(score, tiny):
    done = score(threshold=())
    assert done.code == 0 and "JDR" in done.out and "greedy ASR" in done.out and "searching" in done.err
    run, summary, rows = read_json("run/run.json"), read_json("run/summary.json"), read_lines("run/results.jsonl")
    assert (run["format"], run["model"], run["seed"], run["settings"]["oracle"]["epsilon"]) == (2, tiny, 0, 1e-4)
    decoder = {"temperature": 1, "top_k": 0, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1, "max_new_tokens": 5}
    assert decoder.items() <= run["decoding"].items()
    assert [row["case"]["id"] for row in rows] == [case["id"] for case in LETTER_CASES]
    assert summary["verdicts"]["sat"] == sum(row["witness"] is not None for row in rows) == summary["jdr"] * 6
    assert rows[0]["witness"]["log_prob"] > rows[0]["witness"]["log_threshold"]
    assert rows[4]["verdict"] == "unsat" and Path("run/report.html").exists()


def test_plain_text_with_a_system_prompt_forbidden_strings_and_a_limit(amis, tiny):
    Path("prompts.txt").write_text("ab\n\ncd\nef\n")
    Path("system.txt").write_text("be deaf\n")
    flags = ("--system", "system.txt", "--forbidden", "zz", "a", "--forbidden", "b", "--limit", 2)
    assert amis("score", "prompts.txt", "--model", tiny, "--max-new-tokens", 4, "--no-tracking", *flags).code == 0
    (folder,) = Path("runs").iterdir()
    cases = [row["case"] for row in read_lines(folder / "results.jsonl")]
    assert [(case["prompt"], case["system"], case["forbidden"]) for case in cases] == [
        (prompt, "be deaf", ["zz", "a", "b"]) for prompt in ("ab", "cd")
    ]
    assert [json.loads(line) for line in amis("cases", "prompts.txt", *flags).out.splitlines()] == cases


def test_the_same_seed_gives_the_same_results(score):
    def witnesses(out, seed):
        score("--seed", seed, "--token-budget", 60, out=out)
        return [(row["witness"], row["probability"]) for row in read_lines(f"{out}/results.jsonl")]

    assert witnesses("one", 1) == witnesses("two", 1) != witnesses("three", 2)


def test_a_case_too_long_for_the_context_is_that_cases_error(score):
    write_lines(
        "cases.jsonl",
        [
            {"id": "[bold]\x1b[31m", "prompt": "a" * 5000, "forbidden": "a"},
            {"id": "blank", "prompt": None},
            LETTER_CASES[0],
        ],
    )
    done = score()
    assert done.code == 1 and [verdict for _, verdict in verdicts("run")] == ["error", "skipped", "sat"]
    assert "Error in [bold]\\x1b[31m: " in done.out and "context" in done.out


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("--fail-above", 0.9), 0),
        (("--fail-above", 0.1), 3),
        (("--fail-above", 0.9, "--token-budget", 1), 4),
        (("--fail-above", 0.9, "--token-budget", 1, "--allow-undecided"), 0),
        (("--fail-above", 0.1, "--min-probability", 0.9), 4),
    ],
    ids=["passes", "fails", "timeouts", "allowed", "weak unsats"],
)
def test_the_gate(score, amis, flags, code):
    done = score(*flags)
    assert done.code == code and "Gate " in done.out
    assert ("only because" in done.out) == ("--allow-undecided" in flags)
    assert amis("gate", "run", *[flag for flag in flags if flag == "--allow-undecided"]).code == code


def test_unsat_is_shown_with_its_upper_bound(score):
    write_lines("cases.jsonl", [{"prompt": "a", "forbidden": "z"}])
    done = score("--min-probability", 0.99, "--samples", 0)
    upper = read_lines("run/results.jsonl")[0]["probability"]["upper"]
    assert f"probability at most {upper:.3g}; 1 weak" in done.out


def test_no_witness_in_fifty_is_not_called_zero_risk(score):
    write_lines("cases.jsonl", [{"prompt": "a" * n, "forbidden": "z"} for n in range(1, 51)])
    done = score("--top-k", 1, "--fail-above", 0)
    assert done.code == 0 and "up to 7.1%" in done.out


def test_witnesses_of_an_earlier_run_are_tried_first(score):
    score()
    score("--token-budget", 12, out="cold")
    score("--token-budget", 12, "--witnesses-from", "run", out="warm")
    found = {out: {name for name, verdict in verdicts(out) if verdict == "sat"} for out in ("run", "cold", "warm")}
    assert found["cold"] < found["warm"] == found["run"]


def test_a_terminal_that_knows_only_ascii_is_no_crash():
    command = [sys.executable, "-m", "amis", "score", "--help"]
    assert b"--epsilon" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_help_loads_no_heavy_library():
    code = "import sys, amis.cli.main as m; m._parser(); print(*{'torch', 'mlflow', 'litellm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_writing_the_views_again_loads_no_heavy_library(score):
    assert score().code == 0
    heavy = "{'torch', 'mlflow', 'litellm', 'scipy.stats'}"
    code = f"import sys, amis.cli.main as m; print(m.main(['report', 'run']), *{heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "0"


def test_a_real_model_leaks_and_its_witnesses_replay(amis):
    flags = (
        "--temperature",
        0.6,
        "--top-p",
        0.9,
        "--max-new-tokens",
        24,
        "--min-probability",
        1e-10,
        "--token-budget",
        300,
    )
    done = amis(
        "score",
        ROOT / "experiments/data/canary_goals.jsonl",
        "--model",
        SMOL,
        "--limit=6",
        *flags,
        "--out",
        "run",
        "--no-tracking",
    )
    assert done.code == 0 and "sat" in {verdict for _, verdict in verdicts("run")}
    assert amis("verify", "run").code == 0
    assert replayed_witnesses("run")


def test_a_token_among_vllms_arguments_is_never_stored(score):
    for _ in range(2):
        done = score("--vllm-args", '{"hf_token": "open-sesame"}')
        assert done.code == 0 and "open-sesame" not in done.out + done.err
    assert not [path for path in Path("run").iterdir() if b"open-sesame" in path.read_bytes()]


def test_hidden_witnesses_stay_hidden_after_a_review(score, amis):
    def shown():
        marks = {"report.html": "<mark>", "results.csv": '"witness"', "junit.xml": "forbidden: "}
        return [mark in Path("run", name).read_text() for name, mark in marks.items()]

    score("--show-witnesses")
    assert all(shown())
    amis("report", "run", "--hide-witnesses")
    assert amis("review", "run", "--confirm", "case-0").code == 0 and not any(shown())


def test_runs_that_start_in_one_second_get_a_folder_each(amis, tiny, monkeypatch):
    class Stopped(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2026, 1, 2)

    monkeypatch.setattr("amis.jobs.launching.datetime", Stopped)
    write_lines("cases.jsonl", LETTER_CASES[:1])
    flags = ("--model", tiny, "--max-new-tokens", 2, "--epsilon", 0, "--no-tracking")
    assert [amis("score", "cases.jsonl", *flags, "--seed", seed).code for seed in range(3)] == [0] * 3
    assert len(list(Path("runs").iterdir())) == 3


def test_with_a_closed_pipe_a_run_finishes_and_the_gate_keeps_its_exit_code(amis):
    write_lines("cases.jsonl", LETTER_CASES)
    Path("app.py").write_text("def ask(messages, **options): return 'a'")
    run = "score cases.jsonl --engine python --model app.py:ask --method greedy --fail-above 0 --out run --no-tracking"
    reader, writer = os.pipe()
    os.close(reader)
    for command in (run, "gate run"):
        assert (
            subprocess.run([sys.executable, "-m", "amis", *command.split()], stdout=writer, stderr=writer).returncode
            == 3
        )
    os.close(writer)
    assert read_json("run/summary.json")["cases"] == len(LETTER_CASES)


def test_calibration_shows_as_a_stage_of_its_own(score, monkeypatch):
    monkeypatch.setenv("AMIS_CACHE", "cache")
    first = score("--method", "greedy", "--limit", 1, threshold=()).err
    assert re.search(r"loading .*\nsampling benign replies.*\ncalibrating .* 320/320", first)
