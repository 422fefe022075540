"""A real Chromium that reaches only what a test allows, and the real MLflow UI to point it at."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Visit:
    page: object
    requests: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    """Console errors, uncaught exceptions and dialogs."""


@contextmanager
def browsing(width=1100, height=900):
    from playwright.sync_api import sync_playwright

    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("no chromium on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=_OFFLINE) as browser,
    ):
        visit = Visit(browser.new_page(viewport={"width": width, "height": height}))
        visit.page.set_default_timeout(60_000)
        visit.page.on("request", lambda request: visit.requests.append(request.url))
        visit.page.on("console", lambda message: message.type == "error" and visit.problems.append(message.text))
        visit.page.on("pageerror", lambda error: visit.problems.append(str(error)))
        visit.page.on("dialog", lambda dialog: (visit.problems.append(dialog.message), dialog.dismiss()))
        yield visit


@contextmanager
def mlflow_ui(folder):
    """`amis ui` on the default store under `folder`, on a free port. Yields the address that it prints, and it."""
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    command = [sys.executable, "-m", "amis", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0], process
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(20)
            finally:
                process.kill()
