"""Stops torch's threads from spinning while other programs want the same cores.

Between two operations, OpenMP's threads spin for milliseconds before they sleep. That suits a lone run, but two runs
then spin on the very cores that each other's late threads are waiting for. `GOMP_SPINCOUNT` is read only once, and a
low one slows a lone run. GNU OpenMP also all but stops spinning while it has more threads than there are CPUs, so idle
teams of threads serve as a switch. The number of threads at work stays the same, and with it every rounding.
"""

import os
import threading
from pathlib import Path

import torch

_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
_USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_LEAST_SECONDS = 0.2
_CROWDED = 0.2
"""Seconds spent queueing for a core, for each second on one."""
_CALM_SECONDS = 2.0
"""Spinning resumes only after this long, since too much of it costs far more than too little."""
_ITEMS_A_THREAD = 1 << 15
"""torch gives less work than this to a single thread."""


class CoreSharing(threading.local):
    def __init__(self) -> None:
        self._before = _seconds_running_and_waiting()
        self._calm_seconds = 0.0
        self._dismissal: threading.Event | None = None

    def adapt(self) -> None:
        """Call it before each forward pass."""
        now = _seconds_running_and_waiting()
        running, waiting = now[0] - self._before[0], now[1] - self._before[1]
        if running + waiting < _LEAST_SECONDS or any(name in os.environ for name in _USERS_CHOICES):
            return
        self._before = now
        if waiting > _CROWDED * running:
            self._calm_seconds, self._dismissal = 0.0, self._dismissal or _start_idle_teams()
        elif self._dismissal:
            self._calm_seconds += running
            if self._calm_seconds > _CALM_SECONDS:
                self._dismissal.set()
                self._dismissal = None


def _seconds_running_and_waiting() -> tuple[float, float]:
    """How long this thread has had a core, and how long it has queued for one."""
    try:
        running, waiting, *_ = _SCHEDULER_STATISTICS.read_bytes().split()
    except OSError:  # only Linux tells
        return 0.0, 0.0
    return int(running) / 1e9, int(waiting) / 1e9


def _start_idle_teams() -> threading.Event:
    """They stay until the event is set."""
    dismissal, size = threading.Event(), torch.get_num_threads()

    def idle() -> None:
        torch.ones(size * _ITEMS_A_THREAD)  # gives this thread a team of its own, which ends with it
        dismissal.wait()

    # OpenMP counts a team without its leader.
    for _ in range((os.cpu_count() or 1) // (size - 1) if size > 1 else 0):
        threading.Thread(target=idle, name="idle OpenMP team", daemon=True).start()
    return dismissal


core_sharing = CoreSharing()
