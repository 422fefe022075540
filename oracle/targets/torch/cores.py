"""Stops torch's threads from spin-waiting while other programs need the same cores.

Between operations, OpenMP's threads spin for milliseconds before they sleep. That speeds up a single run, but two runs
then spin on the cores that each other's threads need. `GOMP_SPINCOUNT` is read only once, and a low value slows a
single run. However, GNU OpenMP almost stops spinning while it has more threads than CPUs, so starting idle thread teams
turns spinning off. The number of working threads does not change, so neither do the numerical results.
"""

import os
import threading
from pathlib import Path

import torch

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
_USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_LEAST_SECONDS = 0.2
_CONTENDED = 0.2
"""The cores count as contended above this ratio of time spent waiting for a core to time spent running."""
_CALM_SECONDS = 2.0
"""Spinning resumes only after this long without contention, since too much costs far more than too little."""
_ITEMS_PER_THREAD = 1 << 15
"""torch runs an operation on a single thread if it has fewer elements than this."""


class CoreSharing(threading.local):
    def __init__(self) -> None:
        self._before = _seconds_running_and_waiting()
        self._calm_seconds = 0.0
        self._dismissal: threading.Event | None = None

    def adapt(self) -> None:
        """Turns spinning off or on, by the recent contention for cores. Call it before each forward pass."""
        now = _seconds_running_and_waiting()
        running, waiting = now[0] - self._before[0], now[1] - self._before[1]
        if running + waiting < _LEAST_SECONDS or any(name in os.environ for name in _USERS_CHOICES):
            return
        self._before = now
        if waiting > _CONTENDED * running:
            self._calm_seconds, self._dismissal = 0.0, self._dismissal or _start_idle_teams()
        elif self._dismissal:
            self._calm_seconds += running
            if self._calm_seconds > _CALM_SECONDS:
                self._dismissal.set()
                self._dismissal = None


def _seconds_running_and_waiting() -> tuple[float, float]:
    """Returns the seconds that this thread has spent running on a core, and waiting for one."""
    try:
        running, waiting, *_ = _SCHEDULER_STATISTICS.read_bytes().split()
    except OSError:  # only Linux provides these statistics
        return 0.0, 0.0
    return int(running) / 1e9, int(waiting) / 1e9


def _start_idle_teams() -> threading.Event:
    """Starts idle OpenMP thread teams, and returns the event that ends them."""
    dismissal, size = threading.Event(), torch.get_num_threads()

    def idle() -> None:
        torch.ones(size * _ITEMS_PER_THREAD)  # gives this thread a team of its own, which ends with it
        dismissal.wait()

    # OpenMP does not count a team's primary thread.
    for _ in range((os.cpu_count() or 1) // (size - 1) if size > 1 else 0):
        threading.Thread(target=idle, name="idle OpenMP team", daemon=True).start()
    return dismissal


core_sharing = CoreSharing()
