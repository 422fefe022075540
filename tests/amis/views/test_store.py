"""Local stores that are missing, damaged, half made or moved."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from amis.views.tracking import local_store, serve_ui, track
from amis.views.tracking.location import Location
from oracle.targets import cache
from oracle.types.errors import InputError
from tests.amis.views.folders import make_campaign, make_run, result, template
from tests.support.browser import mlflow_ui


def open_store():
    from mlflow import MlflowClient

    return MlflowClient(Location.current().uri)


def artifacts_of(run):
    store = open_store()
    experiments = [each.experiment_id for each in store.search_experiments()]
    [found] = store.search_runs(experiments, f"tags.`amis.id` = '{run.manifest.id}'")
    return found.info.artifact_uri, [each.path for each in store.list_artifacts(found.info.run_id)]


def test_a_damaged_store_does_not_stop_a_run(client, tmp_path, monkeypatch, warnings):
    (tmp_path / "bad.db").write_text("not a database " * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/bad.db")
    assert not track(make_run(tmp_path / "run"), "RUNNING")
    assert len(warnings) == 1


def test_a_creation_that_is_cut_short_leaves_no_store(client, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sqlite3.connect", interrupt)
        local_store.prepare(Location.current())
    assert not (tmp_path / "mlruns" / "mlflow.db").exists()
    local_store.prepare(Location.current())
    assert [path.name for path in tmp_path.glob("mlruns/*mlflow.db*") if path.suffix != ".lock"] == ["mlflow.db"]
    assert open_store().get_experiment("0").artifact_location == (tmp_path / "mlruns/artifacts/0").as_uri()


@pytest.mark.parametrize("damage", [None, 7, "not base64", "AAAA"])
def test_the_migrations_run_once_unless_their_result_is_damaged(tmp_path, monkeypatch, damage):
    from importlib.metadata import version

    migrations = iter([b"first", b"second"])
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path))
    monkeypatch.setattr(local_store, "_migrated", lambda: next(migrations))
    in_a_new_process = local_store.empty_database.__wrapped__
    assert [in_a_new_process(), in_a_new_process()] == [b"first", b"first"]
    cache.store("empty-mlflow-store", version("mlflow"), damage)
    assert in_a_new_process() == b"second"


@pytest.mark.slow
def test_two_processes_make_one_sound_store(tmp_path, monkeypatch):
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path / "cache"))
    home = tmp_path / "my 100% home"
    runs = [make_run(home / name, [result("a")]) for name in "ab"]
    commands = [[sys.executable, "-m", "amis", "log", str(run.folder)] for run in runs]
    assert [process.wait(180) for process in [subprocess.Popen(command, cwd=home) for command in commands]] == [0, 0]
    assert [path.name for path in (home / "mlruns").glob("*mlflow.db*") if path.suffix != ".lock"] == ["mlflow.db"]


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_artifacts_go_along_with_the_project(client, tmp_path, monkeypatch, carry):
    old, new, elsewhere = tmp_path / "old 100%", tmp_path / "new é", (tmp_path / "disk" / "artifacts").as_uri()
    earlier = make_run(old / "run", [result("a")], oracle={"log_texts": True})
    monkeypatch.chdir(old)
    assert track(earlier, "FINISHED")
    theirs = open_store().create_experiment("theirs", elsewhere)
    carry(old, new)
    monkeypatch.chdir(new)
    later = make_run(Path("later"), [result("a")], oracle={"log_texts": True})
    assert track(later, "FINISHED")
    for uri, names in map(artifacts_of, (earlier, later)):
        assert uri.startswith(new.as_uri()) and names == ["results.jsonl"]
    assert open_store().get_experiment(theirs).artifact_location == elsewhere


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
