"""Spreads cases and chat calls over Ray actors. This process stays the only writer of the run folder."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from amis.config.settings import ScoreSettings
from amis.workers.actor import Report
from amis.workers.local import Job
from amis.workers.ray_cluster import start_actors
from oracle.sampling.draws import DrawRequest
from oracle.search.calibration import Progress
from oracle.session import Done, Work
from oracle.targets.base import Target
from oracle.targets.models import ModelInfo, Models
from oracle.targets.recorded import CallLog
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError, one_line
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold
from oracle.types.transcript import Request, Transcript

log = logging.getLogger(__name__)

_ROWS_A_HANDOUT, _ROWS_A_CASE = 64, 16
_CALLS_A_HANDOUT = 64


@dataclass(eq=False)
class _Member:
    actor: Any
    work: dict[int, Work] = field(default_factory=dict)
    """What it holds, by ticket."""
    room: int = 1
    """How many more rows its batch could take when it last reported."""


class RayWorkers:
    """Ray starts at the first call that needs it, so that a bad file is refused without waiting for it."""

    def __init__(self, settings: ScoreSettings) -> None:
        self._settings = settings
        self._started: list[_Member] | None = None
        self._inspected: dict[str, ModelInfo] = {}
        self._job: Job | None = None
        self._tickets = count()
        self._orphans: deque[Work] = deque()
        """The work of members that died."""
        self._warned: set[str] = set()

    def close(self) -> None:
        if self._started is not None:
            ray.shutdown()

    def inspect(self, settings: ModelSettings) -> ModelInfo:
        """On the workers, whose devices and files may differ from this machine's."""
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
        while isinstance(found := self._on_one("go_on_calibrating", target, settings), Progress):
            on_progress(found)
        return found  # type: ignore[no-any-return]

    def target(self, settings: ModelSettings) -> Target:
        # A remote model needs no worker, and its concurrency is bounded only if one process makes all its calls.
        return Models().target(settings) if settings.chat_only else _SpreadTarget(self, settings)

    def run(self, job: Job, work: Iterable[Work | None]) -> Iterator[Done]:
        if job is not self._job:
            self._on_all("begin", replace(job, calls=CallLog(job.calls.known)))
            self._job = job
        new = iter(work)
        pending: dict[Any, _Member] = {}
        while True:
            free = [member for member in self._members if member not in pending.values()]
            handouts, more_is_waiting = self._deal(free, new)
            for member in free:
                if member.work:
                    pending[member.actor.call.remote("advance", handouts[member], more_is_waiting)] = member
            if not pending:
                return
            (reference,), _ = ray.wait(list(pending))
            member = pending.pop(reference)
            alive, report = self._collect(member, reference)
            if alive:
                yield from _receive(member, report, job.calls)
            else:
                self._orphans += member.work.values()

    def spread(self, settings: ModelSettings, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        # Neighbours stay together, since they tend to share a prefix.
        size = min(math.ceil(len(requests) / len(self._members)), _CALLS_A_HANDOUT)
        waiting = deque(range(0, len(requests), size))
        pending: dict[Any, tuple[_Member, int]] = {}
        while waiting or pending:
            for member in self._members:
                if waiting and all(member is not busy for busy, _ in pending.values()):
                    start = waiting.popleft()
                    pending[member.actor.call.remote("complete", settings, requests[start : start + size])] = (
                        member,
                        start,
                    )
            (reference,), _ = ray.wait(list(pending))
            member, start = pending.pop(reference)
            alive, replies = self._collect(member, reference)
            if alive:
                yield from enumerate(replies, start)
            else:
                waiting.appendleft(start)

    def _deal(
        self, members: list[_Member], new: Iterator[Work | None]
    ) -> tuple[dict[_Member, list[tuple[int, Work]]], bool]:
        """Deals work to the members in turn, as far as they have room. Also returns whether more may be waiting."""
        handouts: dict[_Member, list[tuple[int, Work]]] = {member: [] for member in members}
        # A draw takes one row. A search or a look takes many, and how many shows only once it has started.
        room = {member: min(member.room, _ROWS_A_HANDOUT) for member in members}
        while takers := [member for member in members if room[member] > 0]:
            for member in takers:
                is_orphan = bool(self._orphans)
                if (work := self._orphans.popleft() if is_orphan else next(new, None)) is None:
                    return handouts, False
                member.work[ticket := next(self._tickets)] = work
                if is_orphan and isinstance(work, DrawRequest):
                    work = replace(work, was_launched=True)
                handouts[member].append((ticket, work))
                room[member] -= 1 if isinstance(work, DrawRequest) else _ROWS_A_CASE
        return handouts, True

    def _on_one(self, method: str, *arguments: object) -> Any:
        while True:
            member = self._members[0]
            alive, value = self._collect(member, member.actor.call.remote(method, *arguments))
            if alive:
                return value

    def _on_all(self, method: str, *arguments: object) -> list[Any]:
        calls = [(member, member.actor.call.remote(method, *arguments)) for member in self._members]
        return [value for member, call in calls for alive, value in [self._collect(member, call)] if alive]

    def _collect(self, member: _Member, reference: Any) -> tuple[bool, Any]:
        """Whether the worker is still alive, and its answer."""
        try:
            value, warnings = ray.get(reference)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
            self._members.remove(member)
            if not self._members:
                raise RunError(f"every worker has died; the last with {one_line(error)}") from None
            log.warning("a worker died; its work goes to the other %d", len(self._members))
            return False, None
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        return True, value

    @property
    def _members(self) -> list[_Member]:
        if self._started is None:
            self._started = []
            self._started += map(_Member, start_actors(self._settings))
        return self._started


@dataclass(eq=False)
class _SpreadTarget(Target):
    workers: RayWorkers
    settings: ModelSettings

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Transcript]]:
        return self.workers.spread(self.settings, requests)


def _receive(member: _Member, report: Report, log: CallLog) -> Iterator[Done]:
    for key, reply in report.calls.items():
        if key not in log.known:
            log.record(key, reply)
    member.room = report.room
    for ticket, result in report.done:
        yield member.work.pop(ticket), result
