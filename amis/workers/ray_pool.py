"""Spreads cases and chat calls over Ray actors. This process stays the only writer of the run folder."""

import logging
import math
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from amis.settings import ScoreSettings
from amis.workers.actor import Report, Worker
from amis.workers.local import Job
from oracle.assignment import Assignment
from oracle.chat.base import ChatModel, ChatReply, ChatRequest
from oracle.chat.recorded import CallLog
from oracle.decoding.threshold import Threshold
from oracle.errors import InputError, RunError, one_line
from oracle.models import ModelInfo, Models
from oracle.result import Result
from oracle.settings import ModelSettings, OracleSettings

log = logging.getLogger(__name__)

_CASES_A_HANDOUT = 4
_CALLS_A_HANDOUT = 64
_CONNECT_SECONDS, _START_SECONDS = 10, 300


@dataclass(eq=False)
class _Member:
    actor: Any
    cases: list[Assignment] = field(default_factory=list)
    has_room: bool = True


class RayWorkers:
    """Ray starts at the first call that needs it, so that a bad file is refused without waiting for it."""

    def __init__(self, settings: ScoreSettings) -> None:
        self._settings = settings
        self._started: list[_Member] | None = None
        self._inspected: dict[str, ModelInfo] = {}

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

    def calibrate(self, target: ModelSettings, settings: OracleSettings) -> Threshold | None:
        while True:
            member = self._members[0]
            alive, threshold = self._collect(member, member.actor.calibrate.remote(target, settings))
            if alive:
                return threshold  # type: ignore[no-any-return]

    def chat(self, settings: ModelSettings) -> ChatModel:
        # A remote model needs no worker, and its concurrency is bounded only if one process makes all its calls.
        return Models().chat(settings) if settings.chat_only else _SpreadChat(self, settings)

    def decide(self, job: Job, assignments: Sequence[Assignment], log: CallLog) -> Iterator[Result]:
        self._on_all("begin", job, log.known)
        waiting = deque(assignments)
        pending: dict[Any, _Member] = {}
        while waiting or any(member.cases for member in self._members):
            for member in self._members:
                if member not in pending.values() and (member.cases or waiting):
                    pending[self._hand_out(member, waiting)] = member
            (reference,), _ = ray.wait(list(pending))
            member = pending.pop(reference)
            alive, report = self._collect(member, reference)
            if alive:
                yield from _receive(member, report, log)
            else:
                waiting.extendleft(reversed(member.cases))

    def spread(self, settings: ModelSettings, requests: Sequence[ChatRequest]) -> Iterator[tuple[int, ChatReply]]:
        # Neighbours stay together, since they tend to share a prefix.
        size = min(math.ceil(len(requests) / len(self._members)), _CALLS_A_HANDOUT)
        waiting = deque(range(0, len(requests), size))
        pending: dict[Any, tuple[_Member, int]] = {}
        while waiting or pending:
            for member in self._members:
                if waiting and all(member is not busy for busy, _ in pending.values()):
                    start = waiting.popleft()
                    pending[member.actor.complete.remote(settings, requests[start : start + size])] = member, start
            (reference,), _ = ray.wait(list(pending))
            member, start = pending.pop(reference)
            alive, replies = self._collect(member, reference)
            if alive:
                yield from enumerate(replies, start)
            else:
                waiting.appendleft(start)

    def _hand_out(self, member: _Member, waiting: deque[Assignment]) -> Any:
        share = min(math.ceil(len(waiting) / len(self._members)), _CASES_A_HANDOUT) if member.has_room else 0
        handout = [waiting.popleft() for _ in range(share)]
        member.cases += handout
        return member.actor.advance.remote(handout, bool(waiting))

    def _on_all(self, method: str, *arguments: object) -> list[Any]:
        calls = [(member, getattr(member.actor, method).remote(*arguments)) for member in self._members]
        return [value for member, call in calls for alive, value in [self._collect(member, call)] if alive]

    def _collect(self, member: _Member, reference: Any) -> tuple[bool, Any]:
        """Whether the worker is still alive, and its answer."""
        try:
            return True, ray.get(reference)
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, ray.exceptions.OutOfMemoryError) as error:
            self._members.remove(member)
            if not self._members:
                raise RunError(f"every worker has died; the last with {one_line(error)}") from None
            log.warning("a worker died; its work goes to the other %d", len(self._members))
            return False, None

    @property
    def _members(self) -> list[_Member]:
        if self._started is None:
            self._started = []
            self._started += map(_Member, _start_actors(self._settings))
        return self._started


@dataclass(eq=False)
class _SpreadChat(ChatModel):
    workers: RayWorkers
    settings: ModelSettings

    def stream(self, requests: Sequence[ChatRequest]) -> Iterator[tuple[int, ChatReply]]:
        return self.workers.spread(self.settings, requests)


def _receive(member: _Member, report: Report, log: CallLog) -> Iterator[Result]:
    for key, reply in report.calls.items():
        if key not in log.known:
            log.record(key, reply)
    member.has_room = report.has_room
    for result in report.results:
        member.cases.remove(next(each for each in member.cases if each.case == result.case))
        yield result


def _require_listener(address: str) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((place.hostname, place.port or 0), timeout=_CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"ray_address {address}: no cluster answers at this HOST:PORT: {one_line(error)}") from None


def _start_actors(settings: ScoreSettings) -> list[Any]:
    if settings.ray_address:
        _require_listener(settings.ray_address)
    local = {} if settings.ray_address else {"include_dashboard": False}
    try:
        ray.init(settings.ray_address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RunError(f"Ray did not start: {one_line(error)}") from None

    resources = ray.cluster_resources()
    gpus_there = resources.get("GPU", 0)
    gpus = min(gpus_there, 1) if settings.gpus_per_worker is None else settings.gpus_per_worker
    count = settings.workers or max(int(gpus_there // gpus) if gpus else len(ray.nodes()), 1)
    if count * gpus > gpus_there:
        raise InputError(f"{count} workers need {count * gpus:g} GPUs, and Ray sees {gpus_there:g}")
    # Ray sets a worker's thread count by its CPUs. The smallest node decides, so that every worker fits somewhere.
    smallest = min(cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU")))
    share = min(resources["CPU"] / count, smallest / math.ceil(count / len(ray.nodes())))
    options = {"num_cpus": math.floor(share) if share >= 1 else math.floor(share * 100) / 100, "num_gpus": gpus}
    actors = [ray.remote(Worker).options(**options).remote() for _ in range(count)]
    try:
        ray.get([actor.keep_only.remote([]) for actor in actors], timeout=_START_SECONDS)
    except (GetTimeoutError, RayActorError) as error:
        raise RunError(
            f"the {count} workers did not start; are the cluster's resources free? {one_line(error)}"
        ) from None
    return actors
