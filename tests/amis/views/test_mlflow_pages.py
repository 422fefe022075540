"""A real tracking server, and MLflow's pages in a real browser."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from amis.cli.main import main
from amis.views.tracking import track
from tests.amis.views.folders import AWKWARD, make_campaign, make_run, result, template
from tests.support import releases
from tests.support.browser import browsing, mlflow_ui
from tests.support.vllm_real import free_port

pytestmark = pytest.mark.slow

LINE = [template("t0", system="Rate kindly."), template("t1", ["t0"], "Rate sternly.", round=1)]
MARKUP = "![a](/planted) <img src=/planted> [b](/planted) www.example.com *c* _d_ `e` a|b :smile: @ann &amp; 1. ..."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from amis.views.tracking.location import configure_mlflow

    configure_mlflow()
    home, port = tmp_path_factory.mktemp("server"), free_port()
    flags = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///server.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
        process = subprocess.Popen([sys.executable, "-m", "mlflow", "server", *flags.split()], cwd=home)
    with process:
        try:
            for _ in range(480):
                assert process.poll() is None
                with suppress(httpx.HTTPError):
                    httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """A server that has just started, on a busy machine, can miss the usual timeout."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "240")


def runs_on(server, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(server, server)
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, {run.info.run_name: run for run in found}


def test_a_server_gets_a_whole_campaign_once(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.chdir(tmp_path)
    run = make_campaign(tmp_path / "front-desk", LINE)
    assert track(run, "RUNNING") and track(run, "FINISHED")
    client, runs = runs_on(server, "amis")
    assert {name: each.info.status for name, each in runs.items()} == dict.fromkeys(
        ("front-desk", "template v1 (t0)", "template v2 (t1)"), "FINISHED"
    )
    campaign = runs["front-desk"]
    assert "lineage.png" in [each.path for each in client.list_artifacts(campaign.info.run_id)]
    versions = client.search_prompt_versions(campaign.data.tags["amis.prompt"])
    assert [each.template for each in versions] == ["[system]\n(withheld)\n\n[user]\n(withheld)"] * 2
    assert "Rate" not in Path(client.download_artifacts(campaign.info.run_id, "templates.jsonl", tmp_path)).read_text()
    assert "2 of 3 final prompts" in client.get_experiment_by_name("amis").tags["mlflow.note.content"]
    assert not (tmp_path / "mlruns").exists()


def test_databricks_gets_the_templates_without_a_registry(server, tmp_path, monkeypatch):
    """The server stands in for a workspace, whose tracking API is the same."""
    settings = {"MLFLOW_TRACKING_URI": "databricks", "MLFLOW_EXPERIMENT_NAME": "/Users/ann/amis"}
    settings |= {"DATABRICKS_HOST": server, "DATABRICKS_TOKEN": "made-up", "MLFLOW_ENABLE_DB_SDK": "false"}
    from mlflow import MlflowClient

    MlflowClient(server).create_experiment("/Users/ann/amis", (tmp_path / "artifacts").as_uri())
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert track(make_campaign(tmp_path / "front-desk", LINE), "FINISHED")
    _, runs = runs_on(server, "/Users/ann/amis")
    assert len(runs) == 3 and "amis.prompt" not in runs["front-desk"].data.tags


def test_from_the_printed_link_to_a_templates_own_version(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert track(make_campaign(tmp_path / "on-show", LINE), "FINISHED")
    odd = f"{MARKUP} {AWKWARD}".replace("/", "")
    assert track(make_run(tmp_path / odd, [result("a")]), "FINISHED")
    with mlflow_ui(tmp_path) as (address, _), browsing(width=1600) as visit:
        page, front = visit.page, address.partition("#")[0]
        page.goto(address)
        page.get_by_role("columnheader", name="Source").first.wait_for()
        page.get_by_text(f"Last logged: {odd}.").first.wait_for(state="attached")
        page.get_by_role("link", name="on-show").first.click()
        page.get_by_text("A violation was found for 2 of 3 final prompts").first.wait_for()
        page.get_by_text("in the registry").wait_for(state="attached")
        page.goto(front + page.get_by_role("link", name="version 1").get_attribute("href"))
        page.get_by_text("Rate kindly.").first.wait_for()
    assert not [url for url in visit.requests if "planted" in url]


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("failed", "campaign"):
        assert main(["log", str(releases.make(name))]) == 0
    return tmp_path


def test_from_the_front_page_to_the_template_that_took_over_and_why(logged):
    with mlflow_ui(logged) as (address, _), browsing(width=1600) as visit:
        page = visit.page
        page.goto(address.partition("#")[0])
        page.get_by_role("link", name="amis", exact=True).first.click()
        page.locator(".ag-cell").get_by_role("link", name="campaign").click()
        page.get_by_text("Template v2 took over in round 1, with a new rubric: against v1, on").first.wait_for()
        page.get_by_role("link", name="template v2").first.click()
        page.get_by_text("v2 took over, with a new rubric").first.wait_for()
        assert "alignment goes from 50.0 to 100.0" in page.inner_text("body")


def test_the_risk_and_the_gate_are_still_columns_after_a_visit_to_a_run(logged):
    with mlflow_ui(logged) as (address, _), browsing(width=1900) as visit:
        page = visit.page
        page.goto(address)
        page.locator(".ag-cell").get_by_role("link", name="failed").click()
        page.get_by_text("Gate failed").first.wait_for()
        page.get_by_role("link", name="Runs", exact=True).first.click()
        page.locator(".ag-cell").get_by_text("gate failed, risk 33.3%").wait_for()
        page.get_by_role("columnheader", name="risk_high").first.wait_for()


def test_two_campaigns_lineages_stand_side_by_side(client, store_home, tmp_path):
    runs = [
        make_campaign(tmp_path / name, [LINE[0], LINE[1].model_copy(update={"change": change, "reason": "it gained"})])
        for name, change in (("left", "a new rubric"), ("right", "6 new examples"))
    ]
    assert all(track(run, "FINISHED") for run in runs)
    with mlflow_ui(store_home) as (address, _), browsing(width=1600) as visit:
        page = visit.page
        page.goto(address)
        for name in ("left", "right"):
            index = page.locator(".ag-row", has=page.get_by_role("link", name=name, exact=True)).get_attribute(
                "row-index"
            )
            page.locator(f'.ag-row[row-index="{index}"] input[type=checkbox]').first.check()
        page.get_by_role("button", name="Compare", exact=True).click()
        row = page.locator("tr", has_text="lineage.round_01")
        assert all(change in row.inner_text() for change in ("a new rubric", "6 new examples"))
