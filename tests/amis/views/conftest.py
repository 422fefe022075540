import json
import logging

import pytest

from amis.views.tracking import local_store, updates
from amis.views.tracking.location import Location, configure_mlflow


@pytest.fixture(scope="session")
def store_home(tmp_path_factory):
    """A working directory whose default store the tests share, since making one takes seconds."""
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def client(store_home, monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(store_home)
    location = Location.current()
    configure_mlflow()
    local_store.prepare(location)
    from mlflow import MlflowClient

    return MlflowClient(location.uri, location.uri)


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: seen.append(record.getMessage())
    monkeypatch.setattr(updates.log, "handlers", [handler])
    return seen


@pytest.fixture
def real_score(tmp_path):
    """Runs `amis score` on a tiny model that soon says the forbidden letter, and returns the run's folder."""
    from amis.cli.main import main
    from tests.support.models import save_tiny_model

    def score(cases, *flags, code=0):
        model = save_tiny_model(tmp_path / "model", alphabet="qxz")
        (tmp_path / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
        search = ["--forbidden", "zqz", "--min-probability", "0", "--max-new-tokens", "6", "--token-budget", "400"]
        arguments = [str(tmp_path / "cases.jsonl"), "--model", model, "--out", str(tmp_path / "run"), *search, *flags]
        assert main(["score", *arguments]) == code
        return tmp_path / "run"

    return score
