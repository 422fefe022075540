"""Asks the worker process to log a run folder. MLflow takes seconds to import, and there it holds up no model."""

import logging
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import Timer

from amis.store.stored import StoredRun
from amis.views.tracking.location import Location
from oracle.types.errors import one_line

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 60  # MLflow's own timeout does not stop a server that keeps answering slowly

_given_up: set[tuple[Location, Path]] = set()


@dataclass(frozen=True)
class Update:
    folder: Path
    status: str
    wants_answer: bool
    directory: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=os.environ.copy)


def prepare_to_track() -> None:
    """Start the worker, so that it imports MLflow while the caller loads its models."""
    with suppress(OSError):  # `track` meets the same error, and reports it
        _worker()


def track_meanwhile(run: StoredRun, status: str) -> None:
    """Log the run while the caller works on. Any failure is left for the run's last update to report."""
    if _destination(run) not in _given_up:
        with suppress(OSError):
            _send(Update(run.folder.absolute(), status, wants_answer=False))


def track(run: StoredRun, status: str, patient: bool = False) -> bool:
    """Bring MLflow up to date with the run folder, and return whether that worked. A failure is only a warning.

    After a failure, the rest of the run, sweep or study is not logged. A `patient` caller always tries, and waits for
    as long as the store keeps answering.
    """
    location, folder = destination = _destination(run)
    if destination in _given_up and not patient:
        return False
    try:
        worker = _send(Update(run.folder.absolute(), status, wants_answer=True))
        cause = _answer(worker, limited=not (patient or location.database))
    except OSError as error:
        cause = one_line(error)
    if cause:
        _given_up.add(destination)
        cause = location.without_credentials(cause)[:250]
        log.warning("MLflow at %s was not updated (%s); `amis log %s` does it later", location, cause, folder)
    return not cause


def _destination(run: StoredRun) -> tuple[Location, Path]:
    return Location.current(), (run.folder.parent if run.manifest.parent else run.folder).absolute()


def _send(update: Update) -> subprocess.Popen[bytes]:
    worker = _worker()
    assert worker.stdin, "it is a pipe"
    pickle.dump(update, worker.stdin)
    worker.stdin.flush()
    return worker


def _answer(worker: subprocess.Popen[bytes], limited: bool) -> str:
    """Return why the update failed, or an empty string."""
    assert worker.stdout, "it is a pipe"
    timer, answer = Timer(_LONGEST_WAIT_SECONDS, worker.kill), b""
    try:
        if limited:
            timer.start()
        answer = worker.stdout.readline()
    finally:
        timer.cancel()
        if not answer:  # as after Ctrl-C, when a late answer would be taken for that of the next update
            worker.kill()
            worker.wait()
    return answer.decode().strip() if answer else "the update did not finish"


def _worker() -> subprocess.Popen[bytes]:
    if _start_worker().poll() is not None:
        _start_worker.cache_clear()
    return _start_worker()


@cache
def _start_worker() -> subprocess.Popen[bytes]:
    """This is not `multiprocessing`, which would run the user's own script a second time."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "amis.views.tracking.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C must not reach the worker, which has to log that the run was interrupted
    )
