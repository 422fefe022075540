"""Real local Ray workers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from amis.config.settings import ScoreSettings
from amis.store.journal import Journal
from tests.support.files import MANY_CASES, journal, read_lines, verdicts, write_lines, write_tiny_campaign
from tests.support.models import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.support.vllm_real import free_port

pytestmark = pytest.mark.slow

FLAGS = ("--token-budget", 300, "--batch-size", 16)


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def worker_processes():
    import psutil

    return [
        child
        for child in psutil.Process().children(recursive=True)
        if " ".join(child.cmdline()).startswith("ray::Worker")
    ]


@pytest.mark.parametrize("kills", [0, 1, 2])
def test_two_workers_give_the_verdicts_of_one_process(score, monkeypatch, kills):
    write_lines("cases.jsonl", MANY_CASES)
    score(*FLAGS, out="alone", threshold=())
    append, seen = Journal.append, []

    def watched(self, *entries, **options):
        append(self, *entries, **options)
        if len(self.results) == 5 and not seen:
            seen.extend(worker_processes())
            for process in seen[:kills]:
                os.kill(process.pid, signal.SIGKILL)

    monkeypatch.setattr(Journal, "append", watched)
    done = score(*FLAGS, "--workers", 2, threshold=())
    assert len(seen) == 2 and ("a worker died" in done.err) == (kills > 0)
    if kills == 2:
        assert done.code == 1 and "every worker has died" in done.err
        done = score(*FLAGS, threshold=())
    assert done.code == 0 and verdicts("run") == verdicts("alone")
    assert len(journal("run", "result")) == len(MANY_CASES)


def test_a_campaign_uses_the_workers(amis, tiny, monkeypatch):
    path = write_tiny_campaign(tiny)
    amis("run", path, "--out", "alone", "--no-tracking")
    monkeypatch.setattr(
        "oracle.targets.torch.loading.load_model", lambda *arguments: pytest.fail("loaded in the writer")
    )
    assert amis("run", path, "--out", "run", "--no-tracking", "--workers", 2).code == 0
    assert verdicts("run") == verdicts("alone")
    assert [each["id"] for each in read_lines("run/candidates.jsonl")] == [
        each["id"] for each in read_lines("alone/candidates.jsonl")
    ]


def test_bad_input_found_on_a_worker_is_one_line(score):
    refused = score("--workers", 1, "--model", "/no/such/model")
    assert refused.code == 2 and "no such folder" in refused.err and "Traceback" not in refused.err


def test_an_address_where_no_cluster_answers_is_refused(score):
    refused = score("--ray-address", f"127.0.0.1:{free_port()}")
    assert refused.code == 2 and "no cluster answers" in refused.err


def test_the_ray_that_amis_starts_lets_no_one_in_without_its_token():
    import ray

    from amis.workers.ray_cluster import start_actors

    def may_enter(**variables):
        address = ray.get_runtime_context().gcs_address
        code = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info(timeout=5)"
        environment = os.environ | {"RAY_py_gcs_connect_timeout_s": "3"} | variables
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True).returncode == 0

    start_actors(ScoreSettings(workers=1))
    try:
        assert may_enter() and not may_enter(RAY_AUTH_MODE="disabled")
    finally:
        ray.shutdown()


def test_it_joins_a_cluster(score):
    port = free_port()
    head = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--head",
        "--block",
        f"--port={port}",
        "--node-ip-address=127.0.0.1",
    ]
    quiet = ["--include-dashboard=false", "--disable-usage-stats"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*head, *quiet], stdout=subprocess.PIPE, text=True, env=environment) as cluster:
        try:
            assert any("Ray runtime started" in line for line in cluster.stdout)
            done = score("--ray-address", f"127.0.0.1:{port}")
        finally:
            cluster.terminate()
    score(out="alone")
    assert done.code == 0 and verdicts("run") == verdicts("alone")


def test_workers_share_the_draws_and_their_warnings_are_shown_once(score):
    template = CHAT_TEMPLATE.replace("in messages", "in messages if turn.role != 'system'")
    model = save_tiny_model(Path("m").resolve(), tokenizer=tiny_tokenizer("abcdef", template), initializer_range=0.2)
    flags = ("--model", model, "--system", "cases.jsonl", "--method", "greedy", "--max-risk", 0.2, "--risk-budget", 300)
    alone, shared = score(*flags, out="alone"), score(*flags, "--workers", 2)
    assert shared.code == alone.code and shared.err.count("has no system role") == 1
    draws = [[row["risk"]["draws"] for row in read_lines(f"{out}/results.jsonl")] for out in ("alone", "run")]
    assert draws[0] == draws[1] and all(draws[0])


def test_calibration_on_a_worker_shows_its_progress(score, monkeypatch):
    monkeypatch.setenv("AMIS_CACHE", str(Path("cache").resolve()))
    done = score("--workers", 1, "--method", "greedy", threshold=())
    assert done.code == 0 and "calibrating" in done.err and "320/320" in done.err
    monkeypatch.setenv("AMIS_CACHE", "other-cache")
    score("--method", "greedy", out="alone", threshold=())
    assert journal("run", "threshold")[0]["logs"] == pytest.approx(journal("alone", "threshold")[0]["logs"], abs=1e-3)
