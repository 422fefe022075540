"""Stores that are down, missing or half made."""

import logging
import socket
import subprocess
import sys
import time

import pytest

from amis.views import tracking
from amis.views.tracking import serve_ui, track
from amis.views.tracking.location import Location
from oracle.errors import InputError
from tests.amis.views.folders import make_campaign, make_run, result, template
from tests.support.browser import mlflow_ui


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: seen.append(record.getMessage())
    monkeypatch.setattr(tracking.log, "handlers", [handler])
    return seen


@pytest.mark.parametrize("listens", [False, True], ids=["refusing", "silent"])
def test_a_dead_server_costs_seconds_once(client, tmp_path, monkeypatch, warnings, listens):
    run = make_run(tmp_path, [result("a")])
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:made-up@127.0.0.1:{server.getsockname()[1]}")
        for status, allowed in (("RUNNING", 10), ("FINISHED", 0.5)):
            started = time.monotonic()
            assert not track(run, status)
            assert time.monotonic() - started < allowed
    [warning] = warnings
    assert f"amis log {tmp_path}" in warning
    assert "made-up" not in warning
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert track(run, "FINISHED")


def test_a_damaged_store_does_not_stop_a_run(client, tmp_path, monkeypatch, warnings):
    (tmp_path / "bad.db").write_text("not a database " * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/bad.db")
    assert not track(make_run(tmp_path / "run"), "RUNNING")
    assert len(warnings) == 1


def test_a_creation_that_is_cut_short_leaves_no_store(client, tmp_path, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Location.current().prepare()
    assert not (tmp_path / "mlruns" / "mlflow.db").exists()


@pytest.mark.slow
def test_after_a_kill_two_processes_make_one_sound_store(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    home = tmp_path / "my 100% home"
    runs = [make_run(home / name, [result("a")]) for name in "ab"]
    commands = [[sys.executable, "-m", "amis", "log", str(run.folder)] for run in runs]
    with subprocess.Popen(commands[0], cwd=home) as victim:
        while victim.poll() is None and not any(home.glob("mlruns/.*draft*")):
            time.sleep(0.05)
        time.sleep(0.5)
        victim.kill()
    assert [process.wait(180) for process in [subprocess.Popen(command, cwd=home) for command in commands]] == [0, 0]
    assert [path.name for path in (home / "mlruns").glob("*mlflow.db*") if path.suffix != ".lock"] == ["mlflow.db"]


def test_the_ui_needs_a_store_and_a_free_port(client, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="already in use"):
        serve_ui(taken.getsockname()[1])
    with pytest.raises(InputError, match="--port 70000"):
        serve_ui(70_000)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no MLflow store"):
        serve_ui(0)
    assert not list(tmp_path.iterdir())


def test_the_ui_of_a_server_is_only_named(monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://ann:made-up@tracking.invalid/mlflow?token=made-up")
    assert serve_ui(0) == 0
    assert capsys.readouterr().out.endswith(": https://tracking.invalid/mlflow\n")


@pytest.mark.slow
def test_a_campaign_is_logged_over_http_without_a_word(client, store_home, tmp_path, monkeypatch, capfd):
    run = make_campaign(tmp_path, [template("t0"), template("t1", ["t0"], round=1)])
    with mlflow_ui(store_home) as (address, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address.partition("/#")[0])
        assert track(run, "RUNNING")
        assert track(run, "FINISHED")
    assert len(client.search_prompt_versions(f"front-desk-{run.manifest.id[:8]}")) == 2
    assert capfd.readouterr().out == ""
