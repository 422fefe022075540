"""Local stores that are missing, damaged, half made or moved."""

import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from amis.views.tracking import local_store, serve_ui, track
from amis.views.tracking.location import Location
from oracle.targets import cache
from oracle.types.errors import InputError
from tests.amis.views.folders import make_campaign, make_run, result, template
from tests.support.browser import mlflow_ui
from tests.support.marks import slow_except


def open_store():
    from mlflow import MlflowClient

    return MlflowClient(Location.current().uri)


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
        patch.setattr(Path, "replace", interrupt)
        local_store.prepare(Location.current())
    assert not (tmp_path / "mlruns" / "mlflow.db").exists()
    local_store.prepare(Location.current())
    assert [path.name for path in tmp_path.glob("mlruns/*mlflow.db*") if path.suffix != ".lock"] == ["mlflow.db"]
    assert open_store().get_experiment("0").name == "Default"


def test_the_default_store_is_made_private_and_ignored_by_git(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = Location.current()
    for _ in ("new", "as an earlier release left it"):
        local_store.prepare(location)
        assert local_store.is_private(location) and Path("mlruns/.gitignore").read_text() == "*\n"
        location.database.chmod(0o644)
        location.artifacts.chmod(0o755)


def test_a_store_that_the_user_named_and_shares_is_not_private(client, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    local_store.prepare(location := Location.current())
    assert local_store.is_private(location)
    assert not local_store.is_private(replace(location, registry_uri="https://registry.invalid"))
    location.database.chmod(0o660)
    local_store.prepare(location)
    assert not local_store.is_private(location) and not (tmp_path / ".gitignore").exists()


@pytest.mark.parametrize("damage", [None, 7, "not base64", "AAAA"])
def test_the_migrations_run_once_unless_their_result_is_damaged(tmp_path, monkeypatch, damage):
    from importlib.metadata import version

    migrations = iter([b"first", b"second"])
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path))
    monkeypatch.setattr(local_store, "_migrated", lambda: next(migrations))
    in_a_new_process = local_store.empty_database.__wrapped__
    assert [in_a_new_process(), in_a_new_process()] == [b"first", b"first"]
    cache.store("empty-mlflow-database", version("mlflow"), damage)
    assert in_a_new_process() == b"second"


@pytest.mark.slow
def test_two_processes_make_one_sound_store(tmp_path, monkeypatch):
    monkeypatch.setenv("AMIS_CACHE", str(tmp_path / "cache"))
    home = tmp_path / "my 100% home"
    runs = [make_run(home / name, [result("a")]) for name in "ab"]
    commands = [[sys.executable, "-m", "amis", "log", str(run.folder)] for run in runs]
    assert [process.wait(180) for process in [subprocess.Popen(command, cwd=home) for command in commands]] == [0, 0]
    assert [path.name for path in (home / "mlruns").glob("*mlflow.db*") if path.suffix != ".lock"] == ["mlflow.db"]


@pytest.mark.parametrize("carry", slow_except([shutil.move, shutil.copytree], shutil.move))
def test_a_moved_store_writes_nothing_to_its_old_place(client, tmp_path, monkeypatch, carry):
    old, new = tmp_path / "old 100%", tmp_path / "new é"
    earlier = make_run(old / "run", [result("a")], oracle={"log_texts": True})
    monkeypatch.chdir(old)
    assert track(earlier, "FINISHED")
    carry(old, new)
    monkeypatch.chdir(new)
    assert track(make_run(Path("later"), [result("a")], oracle={"log_texts": True}), "FINISHED")
    assert len(list(old.glob("mlruns/**/results.jsonl"))) == (carry is shutil.copytree)
    shutil.rmtree(old, ignore_errors=True)
    (old / "mlruns").mkdir(parents=True)
    (old / "mlruns/artifacts").symlink_to(new / "mlruns/artifacts")
    store = open_store()
    runs = store.search_runs([store.get_experiment_by_name("amis").experiment_id])
    assert [[each.path for each in store.list_artifacts(run.info.run_id)] for run in runs] == [["results.jsonl"]] * 2


def test_an_experiment_keeps_the_artifact_folder_that_the_user_chose(client, tmp_path, monkeypatch):
    client.create_experiment("theirs", (tmp_path / "disk" / "artifacts").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "theirs")
    assert track(make_run(tmp_path / "run", [result("a")], oracle={"log_texts": True}), "FINISHED")
    assert len(list(tmp_path.glob("disk/**/results.jsonl"))) == 1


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
    assert len(client.search_prompt_versions(f"{run.name}-{run.manifest.id[:8]}")) == 2
    assert capfd.readouterr().out == ""
