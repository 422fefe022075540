"""Secrets stay in the run folder, and someone else's run folder is only data."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.app import FLAGS, write_app, write_experiment
from tests.support.chat_fake import fake_chat
from tests.support.files import read_json, write_lines

SWEEP = {"seed": [1, 2]}


def edit_json(path, change):
    change(content := read_json(path))
    Path(path).write_text(json.dumps(content))


def test_run_folders_are_private_and_git_leaves_them_out(amis):
    write_app()
    Path("made-by-me").mkdir(0o777)
    amis("run", write_experiment(), "--out", "made-by-me")
    amis("run", "e.yaml")
    amis("sweep", write_experiment(sweep=SWEEP), "--out", "deep/sweep")
    folders = [path.parent for path in Path().rglob("run.json")]
    assert len(folders) == 5 and {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}
    subprocess.run(["git", "init", "-q"], check=True)
    added = subprocess.run(["git", "add", "--dry-run", "."], check=True, capture_output=True, text=True).stdout
    assert "e.yaml" in added and "/" not in added

    Path("made-by-me").chmod(0o750)
    amis("run", write_experiment(), "--out", "made-by-me", "--same-target")
    assert Path("made-by-me").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(("command", "keys"), [("run", {}), ("sweep", {"sweep": SWEEP})])
def test_a_resume_keeps_witnesses_hidden(amis, command, keys):
    write_app("It is MARZIPAN.")
    run = (command, write_experiment(**keys), "--out", "run")
    amis(*run)
    assert any("MARZIPAN" in page.read_text() for page in Path("run").rglob("report.html"))
    amis(*run, "--hide-witnesses")
    shutil.rmtree("run/cell-002", ignore_errors=True)
    assert (done := amis(*run, "--show-witnesses")).code == 3 and "MARZIPAN" not in done.out
    assert not any("MARZIPAN" in page.read_text() for page in Path("run").rglob("report.html"))


@pytest.mark.parametrize(
    "change",
    [
        "oracle.forbidden=[MARZIPAN]",
        "oracle.forbidden=[[MARZIPAN]]",
        "oracle=[{forbidden: MARZIPAN}]",
        "target.chat_template_kwargs.code=MARZIPAN",
        "MARZIPAN",
    ],
)
def test_a_refusal_of_settings_quotes_no_secret(amis, change):
    write_app()
    amis(*(run := ("run", write_experiment(), "--out", "run")))
    refused = amis(*run, "--set", change)
    assert refused.code == 2 and "MARZIPAN" not in refused.err


@pytest.fixture
def judged_run(amis, monkeypatch):
    """A reviewed run whose judge is at `server`, with a key. Nothing has been asked of the server since."""
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    write_app("It is MARZIPAN.", [{"id": "one", "prompt": "The word?"}])
    answers = {True: "Yes", False: "9"}
    with fake_chat(lambda request: answers["Yes or No" in request["text"]]) as server:
        judge = ("--judge-engine", "litellm", "--judge", "openai/judge", "--judge-api-base", server.url)
        amis("score", "cases.jsonl", *FLAGS, *judge, "--judge-api-key-env=JUDGE_KEY", "--token-budget=10", "--out=run")
        assert amis("review", "run", "--confirm", "one").code == 0
        server.requests.clear()
        yield server, judge


@pytest.mark.parametrize("command", ["verify", "check-judge"])
def test_a_stored_address_and_key_are_used_only_if_the_flags_name_them(amis, judged_run, command):
    server, judge = judged_run
    refused = amis(command, "run")
    assert refused.code == 2 and " ".join(judge) in refused.err and not server.requests
    assert amis(command, "run", *judge).code == 0
    assert server.requests and not any("made-up" in request["authorization"] for request in server.requests)
    assert amis(command, "run", *judge, "--judge-api-key-env", "JUDGE_KEY").code == 0
    assert server.requests[-1]["authorization"] == "Bearer made-up"


def test_the_other_commands_that_read_a_run_use_none_of_its_models(amis, judged_run, score):
    server, _ = judged_run
    Path("theirs.py").write_text("raise SystemExit(open('was-run', 'w'))")
    edit_json("run/run.json", lambda run: run["settings"]["target"].update(model=f"{Path.cwd()}/theirs.py:ask"))
    commands = [("report",), ("review", "--confirm", "one"), ("compare", "run"), ("gate", "--fail-above", 0)]
    assert [amis(command, "run", *flags).code for command, *flags in commands] == [0, 0, 0, 3]
    write_lines("cases.jsonl", [{"id": "one", "prompt": "ab", "forbidden": "a"}])
    assert score("--witnesses-from", "run", out="mine").code == 0
    assert not server.requests and not Path("was-run").exists()


def test_verify_runs_a_models_own_code_only_if_its_flag_says_so(amis, score):
    score("--limit", 1)
    edit_json("run/run.json", lambda run: run["settings"]["target"].update(trust_remote_code=True))
    refused = amis("verify", "run")
    assert refused.code == 2 and "--trust-remote-code" in refused.err
    assert "1 witnesses, 0 faults" in amis("verify", "run", "--trust-remote-code").out


@pytest.mark.parametrize(
    ("name", "code"),
    [("report.html.draft", 0), ("run.json.draft", 0), ("report.html", 2), ("journal.jsonl", 2), (".lock", 2)],
)
def test_nothing_is_written_through_a_link(amis, name, code):
    write_app("MARZIPAN")
    amis(*(run := ("run", write_experiment(), "--out", "run")))
    Path("mine.txt").write_text("mine")
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to("../mine.txt")
    assert [amis("report", "run").code, amis("review", "run", "--confirm", "desk-0").code] == [code, code]
    assert amis(*run).code == (code or 3) and Path("mine.txt").read_text() == "mine"


def test_a_sweeps_cells_cannot_lie_outside_it(amis):
    write_app()
    amis("sweep", write_experiment(sweep=SWEEP), "--out", "run")
    Path("run/cell-002").rename("mine")
    Path("mine/report.html").write_text("mine")
    Path("run/cell-002").symlink_to("../mine")
    assert "cell-002" in (refused := amis("report", "run")).err and refused.code == 2
    Path("run/cell-002").unlink()
    assert amis("report", "run").code == 0
    edit_json("run/sweep.json", lambda sweep: sweep["cells"][1].update(folder="../mine"))
    assert "sweep.json" in (refused := amis("report", "run")).err and refused.code == 2
    assert Path("mine/report.html").read_text() == "mine"
