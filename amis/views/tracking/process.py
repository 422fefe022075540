"""The tracking process, as the command that starts it sees it. `worker.py` is the other end."""

import atexit
import os
import pickle
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from amis.store.stored import StoredRun


@dataclass(frozen=True)
class Update:
    run: StoredRun
    status: str
    patient: bool
    directory: Path
    environment: dict[str, str]
    """With the directory, it says where the store is and how to log in."""

    @classmethod
    def of(cls, run: StoredRun, status: str, patient: bool) -> "Update":
        copy = StoredRun(run.folder.absolute(), run.manifest)
        # Read now: later, a round could be half written, and a template be there without the replies that it quotes.
        _ = copy.templates, copy.candidates, copy.campaign
        return cls(copy, status, patient, Path.cwd(), dict(os.environ))


class Tracker:
    """Takes updates in order. Its process ends with this one, by whatever cause, as its input then closes."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "amis.views.tracking.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # out of reach of Ctrl-C, which it has yet to record
        )
        self._waiting: SimpleQueue[tuple[bytes, Future[str | None]]] = SimpleQueue()
        Thread(target=self._relay, daemon=True).start()
        atexit.register(self.close)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, update: Update) -> Future[str | None]:
        """The result is why the update failed, or None."""
        outcome: Future[str | None] = Future()
        self._waiting.put((pickle.dumps(update), outcome))
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _relay(self) -> None:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers, "both are pipes"
        while True:
            update, outcome = self._waiting.get()
            try:
                pickle.dump(update, requests)
                requests.flush()
                cause = pickle.load(answers)
            except (OSError, EOFError, pickle.UnpicklingError):
                self.close()
                cause = f"the tracking process ended with code {self._process.returncode}"
            outcome.set_result(cause)


_started = cache(Tracker)


def tracker() -> Tracker:
    """This process's one tracker, started anew if it has died."""
    if _started().has_ended:
        _started.cache_clear()
    return _started()
