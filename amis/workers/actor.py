"""What runs inside one Ray worker: its own engine and batcher. It writes no file, and hands everything back."""

import logging
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from typing import Any

from amis.workers.local import Job, LocalWorkers
from oracle.search.calibration import Progress
from oracle.session import Work, WorkResult, calibrate_in_steps
from oracle.targets.meter import Usage
from oracle.targets.recorded import CallLog
from oracle.types.errors import RunError
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold
from oracle.types.transcript import Request, Transcript

_SECONDS_BETWEEN_REPORTS = 1.0
_MOST_WARNINGS = 10_000


@dataclass
class Report:
    done: list[tuple[int, WorkResult]]
    """Each result with the ticket that identifies its work."""
    calls: dict[str, Transcript]
    room: int


class Worker(LocalWorkers):
    def __init__(self) -> None:
        super().__init__()
        self._calibration: Generator[Progress, None, Threshold | None] | None = None
        self._warnings = BufferingHandler(_MOST_WARNINGS)
        self._warnings.setLevel(logging.WARNING)
        for name in ("amis", "oracle"):
            logging.getLogger(name).addHandler(self._warnings)

    def call(self, method: str, *arguments: object) -> tuple[Any, list[str], dict[str, Usage]]:
        """Calls a method, and returns its value, its warnings and what it spent. An error takes the value's place."""
        try:
            value = getattr(self, method)(*arguments)
        except RunError as error:
            value = error
        warnings = [each.getMessage() for each in self._warnings.buffer]
        self._warnings.flush()
        return value, warnings, self.meter.take()

    def allow(self, calls: float, dollars: float) -> None:
        self.meter.limit(calls, dollars)

    def calibration_step(self, target: ModelSettings, settings: OracleSettings) -> Progress | Threshold | None:
        """Runs one batch of the calibration. Returns the progress or, after the last batch, the threshold."""
        steps, self._calibration = self._calibration or calibrate_in_steps(self, target, settings), None
        try:
            progress = next(steps)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        self._calibration = steps
        return progress

    def begin(self, job: Job) -> None:
        self._new_calls: dict[str, Transcript] = {}
        self._session = self.open(replace(job, calls=CallLog(job.calls.known, self._new_calls.__setitem__)))
        self._batcher, self._tickets = self._session.batcher(), dict[Work, int]()

    def advance(self, work: Sequence[tuple[int, Work]], more_is_waiting: bool) -> Report:
        """Adds this work to the batch, and runs until there is a result to report or room for more work."""
        for ticket, each in work:
            self._tickets[each] = ticket
            self._batcher.add(self._session.task(each))
        done: list[tuple[int, WorkResult]] = []
        ends = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        while not (done or self._new_calls or self._batcher.idle) and (left := ends - time.monotonic()) > 0:
            if more_is_waiting and self._batcher.room:
                break
            done += [(self._tickets.pop(each), result) for each, result in self._batcher.step(left)]
        calls = self._new_calls.copy()
        self._new_calls.clear()
        return Report(done, calls, self._batcher.room)

    def complete(self, settings: ModelSettings, role: str, requests: Sequence[Request]) -> list[Transcript]:
        return self.target(settings, role).complete(requests)
