"""Servers that refuse, hang or crawl, and the process that keeps them from holding up a run."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from amis.views.tracking import deadline, track, track_meanwhile
from amis.views.tracking.location import Location
from amis.views.tracking.process import tracker
from tests.amis.views.folders import make_run, result

EXPERIMENT = {"experiment": {"experiment_id": "1", "name": "amis", "lifecycle_stage": "active"}}


@contextmanager
def faltering_server(first=(200, EXPERIMENT)):
    """Answers for the experiment, and drips every other answer without end. Yields its address and those requests."""
    over, stuck = threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = first if "get-by-name" in self.path else (200, None)
            self.send_response(status)
            self.end_headers()
            if body:
                self.wfile.write(json.dumps(body).encode())
                return
            stuck.append(self.path)
            with suppress(OSError):
                while not over.wait(0.1):
                    self.wfile.write(b" ")

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", stuck
        finally:
            over.set()
            server.shutdown()


def test_a_dead_server_gets_one_warning_without_its_password(client, tmp_path, monkeypatch, warnings):
    run = make_run(tmp_path, [result("a")])
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:made-up@127.0.0.1:{server.getsockname()[1]}")
        assert not track(run, "RUNNING") and not track(run, "FINISHED")
    [warning] = warnings
    assert f"amis log {tmp_path}" in warning and "made-up" not in warning
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert track(run, "FINISHED")


def test_a_server_that_answers_once_and_hangs_is_given_up(tmp_path, monkeypatch, warnings):
    run = make_run(tmp_path, [result("a")])
    with faltering_server() as (address, stuck):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        track_meanwhile(run, "RUNNING")
        assert not warnings
        assert not track(run, "FINISHED")
    [warning] = warnings
    assert "no answer in 2 s" in warning and len(stuck) == 1


@pytest.mark.parametrize("patient", [False, True])
def test_only_amis_log_waits_for_a_server_that_crawls(monkeypatch, patient):
    monkeypatch.setattr(deadline, "time", type("Clock", (), {"monotonic": iter(range(0, 1000, 7)).__next__}))
    limit, answered = deadline.Deadline(Location("http://127.0.0.1", "amis"), patient), 0
    with suppress(deadline.NoAnswer):
        while answered < 20:
            limit.call(lambda: time.sleep(0.005))
            answered += 1
    assert answered == (20 if patient else 9)


def test_databricks_is_told_what_to_set(tmp_path, monkeypatch, warnings):
    message = "An experiment name must be an absolute path within the Databricks workspace"
    with faltering_server((400, {"error_code": "INVALID_PARAMETER_VALUE", "message": message})) as (address, _):
        monkeypatch.setenv("DATABRICKS_HOST", address)
        monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
        for uri in ("databricks", address):
            monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
            assert not track(make_run(tmp_path), "RUNNING")
    assert ["set MLFLOW_EXPERIMENT_NAME to one, such as /Users/" in each for each in warnings] == [True, True]


@pytest.mark.slow
def test_a_tracker_that_dies_costs_one_update(client, tmp_path, warnings):
    run = make_run(tmp_path, [result("a")])
    tracker().close()
    track_meanwhile(run, "RUNNING")
    tracker().close()
    assert track(run, "FINISHED")
    assert ["the tracking process ended" in each for each in warnings] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("when", ["importing", "waiting"])
def test_no_process_outlives_the_command(tmp_path, how, when):
    psutil = pytest.importorskip("psutil")
    make_run(tmp_path / "run", [result("a")])
    with (
        faltering_server() as (address, stuck),
        subprocess.Popen(
            [sys.executable, "-m", "amis", "log", "run"],
            cwd=tmp_path,
            env=os.environ | {"MLFLOW_TRACKING_URI": address, "MLFLOW_HTTP_REQUEST_TIMEOUT": "600"},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as command,
    ):
        while not ((children := psutil.Process(command.pid).children()) and (stuck or when == "importing")):
            assert command.poll() is None
            time.sleep(0.05)
        command.send_signal(how)
        assert b"Traceback" not in command.communicate(timeout=60)[1]
        with suppress(psutil.NoSuchProcess):
            patience = iter(range(600))
            while children[0].status() != psutil.STATUS_ZOMBIE:
                assert next(patience, None) is not None
                time.sleep(0.1)
