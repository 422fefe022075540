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

from amis.views.tracking import track, track_meanwhile, updates
from tests.amis.views.folders import make_run, result

EXPERIMENT = {"experiment": {"experiment_id": "1", "name": "amis", "lifecycle_stage": "active"}}


@contextmanager
def faltering_server(drips=True):
    """Answers for the experiment, and drips or withholds every other answer. Yields its address and those requests."""
    over, stuck = threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "get-by-name" in self.path:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(EXPERIMENT).encode())
                return
            stuck.append(self.path)
            if not drips:
                over.wait()
                return
            self.send_response(200)
            self.end_headers()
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


def test_a_server_that_hangs_is_not_waited_for_in_every_round(tmp_path, monkeypatch, warnings):
    run = make_run(tmp_path, [result("a")])
    with faltering_server(drips=False) as (address, stuck):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        for _ in range(5):
            track_meanwhile(run, "RUNNING")
        assert not warnings
        assert not track(run, "FINISHED") and not track(run, "FINISHED")
    [warning] = warnings
    assert "(TimeoutError: timed out)" in warning and len(stuck) == 2


@pytest.mark.slow
def test_a_server_that_drips_is_given_up(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(updates, "_LONGEST_WAIT_SECONDS", 2)
    with faltering_server() as (address, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        assert not track(make_run(tmp_path), "FINISHED")
    assert ["did not finish" in each for each in warnings] == [True]


def test_amis_log_tries_again_and_has_no_limit(client, tmp_path, monkeypatch, warnings):
    run = make_run(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    assert not track(run, "FINISHED")
    monkeypatch.setattr(updates, "_LONGEST_WAIT_SECONDS", 0)
    assert not track(run, "FINISHED", patient=True)
    assert ["set MLFLOW_EXPERIMENT_NAME to one, such as /Users/" in each for each in warnings] == [True, True]


@pytest.mark.slow
def test_a_worker_that_died_is_replaced(client, tmp_path, warnings):
    worker = updates._worker()
    worker.kill()
    worker.wait()
    assert track(make_run(tmp_path, [result("a")]), "FINISHED") and not warnings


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
