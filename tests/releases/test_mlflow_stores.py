"""`amis log` finds the runs in the MLflow store that each release wrote, and neither repeats nor loses any."""

from pathlib import Path

import pytest

from tests.releases.folders import assert_holds, restore_mlflow_store, restore_run, slow

TRACKED = {"cec58ec": ["reviewed", "tracked_campaign"], "bda8fa3": ["gate", "endpoint_gate", "campaign", "sweep"]}


def open_store():
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{Path('mlruns/mlflow.db').resolve()}")


def contents():
    client = open_store()
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = {
        run.info.run_id: {
            "status": run.info.status,
            "parent": run.data.tags.get("mlflow.parentRunId"),
            "params": run.data.params,
            "metrics": run.data.metrics,
            "tags": dict.fromkeys(run.data.tags, True),
            "artifacts": {each.path: True for each in client.list_artifacts(run.info.run_id)},
        }
        for run in client.search_runs(experiments)
    }
    prompts = client.search_model_versions("tag.`mlflow.prompt.is_prompt` = 'true'")
    return experiments, runs, {(each.name, each.version): each.tags for each in prompts}


@pytest.mark.parametrize("release", [slow("cec58ec"), "bda8fa3"])
def test_logging_again_finds_the_stored_runs_and_templates(amis, server, release):
    restore_mlflow_store(release, server.url)
    experiments, runs, prompts = contents()
    assert len(prompts) == 2 and sum(bool(run["artifacts"]) for run in runs.values()) == 3

    for name in TRACKED[release]:
        logged = amis("log", restore_run(f"{release}/{name}", server.url, tracked=True))
        assert logged.code == 0, logged.err
    experiments_after, runs_after, prompts_after = contents()
    assert (experiments_after, runs_after.keys(), prompts_after) == (experiments, runs.keys(), prompts)
    # A ratio that rested on the floor is withdrawn, as the changelog says, and its history keeps the old value.
    for run_id, run in runs.items():
        for key in [key for key in run["metrics"] if "risk_over_" in key]:
            history = [each.value for each in open_store().get_metric_history(run_id, key)]
            assert run["metrics"].pop(key) in history
    assert_holds(runs_after, runs)
