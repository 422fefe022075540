"""Spreads cases and chat calls over Ray actors. This process stays the only writer of the run folder."""

import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from amis.config.settings import ScoreSettings
from amis.workers.actor import Report
from amis.workers.local import Job
from amis.workers.ray_cluster import start_actors
from oracle.sampling.draws import Draw, DrawRequest
from oracle.sampling.outcomes import unless_repeated
from oracle.search.calibration import Progress
from oracle.session import Done, Work
from oracle.targets.base import Target
from oracle.targets.meter import Meter
from oracle.targets.models import ModelInfo, Models
from oracle.targets.recorded import CallLog
from oracle.types.case import Case
from oracle.types.errors import CapReached, InputError, RunError, one_line
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold
from oracle.types.transcript import Request, Transcript

log = logging.getLogger(__name__)

_MOST_ROWS_AT_ONCE, _ROWS_PER_SEARCH = 64, 16
_MOST_CALLS_AT_ONCE = 64


@dataclass(eq=False)
class _Handle:
    actor: Any
    work: dict[int, Work] = field(default_factory=dict)
    """The work that it has not finished, by ticket."""
    room: int = 1
    """How many more rows its batch could take when it last reported."""


class RayWorkers:
    """Ray starts at the first call that needs it, so that a bad file is refused without waiting for it."""

    def __init__(self, settings: ScoreSettings) -> None:
        self._settings, self.meter = settings, Meter()
        self._started: list[_Handle] | None = None
        self._inspected: dict[str, ModelInfo] = {}
        self._job: Job | None = None
        self._tickets = count()
        self._to_reassign: deque[Work] = deque()
        """The work of workers that died."""
        self._warn_once = cache(log.warning)

    def close(self) -> None:
        if self._started is not None:
            ray.shutdown()

    def inspect(self, settings: ModelSettings) -> ModelInfo:
        """Inspects the model on the workers, whose devices and files may differ from this machine's."""
        if (key := settings.model_dump_json()) not in self._inspected:
            first, *others = self._on_all("inspect", settings)
            if any(other != first for other in others):
                raise InputError(f"model {settings.model}: the workers see different weights or dtypes under this name")
            self._inspected[key] = first
        return self._inspected[key]

    def keep_only(self, needed: list[ModelSettings]) -> None:
        self._on_all("keep_only", needed)

    def check_cases(self, settings: ModelSettings, cases: Sequence[Case]) -> None:
        self._on_one("check_cases", settings, cases)

    def calibrate(
        self, target: ModelSettings, settings: OracleSettings, on_progress: Callable[[Progress], None]
    ) -> Threshold | None:
        self._share_caps(self._live[:1])
        while isinstance(found := self._on_one("calibration_step", target, settings), Progress):
            on_progress(found)
        return found  # type: ignore[no-any-return]

    def target(self, settings: ModelSettings, role: str) -> Target:
        # A remote model needs no worker, and its concurrency is bounded only if one process makes all its calls.
        return Models(self.meter).target(settings, role) if settings.chat_only else _SpreadTarget(self, settings, role)

    def run(self, job: Job, work: Iterable[Work | None]) -> Iterator[Done]:
        if job is not self._job:
            self._on_all("begin", replace(job, calls=CallLog(job.calls.known)))
            self._job = job
        self._share_caps(self._live)
        new = iter(work)
        pending: dict[Any, _Handle] = {}
        stopped: CapReached | None = None
        while True:
            free = [worker for worker in self._live if worker not in pending.values()]
            assigned, more_is_waiting = self._assign(free, new)
            for worker in free:
                if worker.work:
                    pending[worker.actor.call.remote("advance", assigned[worker], more_is_waiting)] = worker
            if not pending:
                if stopped:
                    raise stopped
                return
            (reference,), _ = ray.wait(list(pending))
            worker = pending.pop(reference)
            try:
                alive, report = self._collect(worker, reference)
            except CapReached as error:  # the others' work is paid for, so it is waited for
                stopped, new = error, iter(())
                worker.work.clear()
                continue
            if alive:
                yield from _receive(worker, report, job)
            else:
                self._to_reassign += worker.work.values()

    def spread(
        self, settings: ModelSettings, role: str, requests: Sequence[Request]
    ) -> Iterator[tuple[int, Transcript]]:
        self._share_caps(self._live)
        # Neighbours stay together, since they tend to share a prefix.
        size = min(math.ceil(len(requests) / len(self._live)), _MOST_CALLS_AT_ONCE)
        waiting = deque(range(0, len(requests), size))
        pending: dict[Any, tuple[_Handle, int]] = {}
        while waiting or pending:
            for worker in self._live:
                if waiting and all(worker is not busy for busy, _ in pending.values()):
                    start = waiting.popleft()
                    reference = worker.actor.call.remote("complete", settings, role, requests[start : start + size])
                    pending[reference] = worker, start
            (reference,), _ = ray.wait(list(pending))
            worker, start = pending.pop(reference)
            alive, replies = self._collect(worker, reference)
            if alive:
                yield from enumerate(replies, start)
            else:
                waiting.appendleft(start)

    def _assign(
        self, workers: list[_Handle], new: Iterator[Work | None]
    ) -> tuple[dict[_Handle, list[tuple[int, Work]]], bool]:
        """Assigns work to the workers in turn, as far as they have room. Also returns whether more may be waiting."""
        assigned: dict[_Handle, list[tuple[int, Work]]] = {worker: [] for worker in workers}
        # A draw takes one row. A search or a look takes many, and how many shows only once it has started.
        room = {worker: min(worker.room, _MOST_ROWS_AT_ONCE) for worker in workers}
        while with_room := [worker for worker in workers if room[worker] > 0]:
            for worker in with_room:
                is_reassigned = bool(self._to_reassign)
                if (work := self._to_reassign.popleft() if is_reassigned else next(new, None)) is None:
                    return assigned, False
                worker.work[ticket := next(self._tickets)] = work
                if is_reassigned and isinstance(work, DrawRequest):
                    work = replace(work, was_launched=True)
                assigned[worker].append((ticket, work))
                room[worker] -= 1 if isinstance(work, DrawRequest) else _ROWS_PER_SEARCH
        return assigned, True

    def _share_caps(self, workers: list[_Handle]) -> None:
        """Each worker gets an even share of what is left, so that together they cannot pass a cap."""
        if min(self.meter.calls_left, self.meter.dollars_left) < math.inf:
            calls, count = min(self.meter.calls_left, sys.maxsize), len(workers)
            for place, worker in enumerate(workers.copy()):
                share = (calls + place) // count, self.meter.dollars_left / count
                self._collect(worker, worker.actor.call.remote("allow", *share))

    def _on_one(self, method: str, *arguments: object) -> Any:
        while True:
            worker = self._live[0]
            alive, value = self._collect(worker, worker.actor.call.remote(method, *arguments))
            if alive:
                return value

    def _on_all(self, method: str, *arguments: object) -> list[Any]:
        calls = [(worker, worker.actor.call.remote(method, *arguments)) for worker in self._live]
        return [value for worker, call in calls for alive, value in [self._collect(worker, call)] if alive]

    def _collect(self, worker: _Handle, reference: Any) -> tuple[bool, Any]:
        """Waits for a worker's answer. Returns whether the worker is still alive, and the answer."""
        try:
            value, warnings, usage = ray.get(reference)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
            self._live.remove(worker)
            if not self._live:
                raise RunError(f"every worker has died; the last with {one_line(error)}") from None
            log.warning("a worker died; its work goes to the other %d", len(self._live))
            return False, None
        for warning in warnings:
            self._warn_once("%s", warning)
        for role, spent in usage.items():
            self.meter.add(role, spent)
        if isinstance(value, RunError):
            raise value
        return True, value

    @property
    def _live(self) -> list[_Handle]:
        if self._started is None:
            self._started = []
            self._started += map(_Handle, start_actors(self._settings))
        return self._started


@dataclass(eq=False)
class _SpreadTarget(Target):
    workers: RayWorkers
    settings: ModelSettings
    role: str

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        return self.workers.spread(self.settings, self.role, requests)


def _receive(worker: _Handle, report: Report, job: Job) -> Iterator[Done]:
    for key, reply in report.calls.items():
        if key not in job.calls.known:
            job.calls.record(key, reply)
    worker.room = report.room
    for ticket, result in report.done:
        checked = unless_repeated(result, job.calls, job.settings) if isinstance(result, Draw) else result
        yield worker.work.pop(ticket), checked
