"""Steps many tasks together and batches what they ask for: schedule, run, hand back.

A task is a generator written for one case. It yields a BatchRequest and is sent the BatchResult.
"""

import gc
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from oracle.targets.deadline import OUT_OF_TIME, OutOfTime, deadline, ending_within
from oracle.types.errors import InputError, RunError, one_line

T = TypeVar("T")

KV_HEADROOM = 0.8
_OBJECTS_A_COLLECTION = 20_000

Judging = Callable[[list[Any]], list[Any]]


class ModelFailure(Exception):
    """The target failed on one task's queries. It is thrown into that task alone."""


class Runner(Protocol):
    batch_rows: int
    capacity: int

    def run(self, queries: Sequence[Any]) -> list[Any]: ...


@dataclass(slots=True)
class BatchRequest:
    queries: list[Any] = field(default_factory=list)
    replies: list[Any] = field(default_factory=list)
    positions: int = 0
    """How many token positions the queries need the target to hold."""
    prefill: int = 0
    """How many of those are a prompt that it has not seen."""


@dataclass(slots=True)
class BatchResult:
    outputs: list[Any]
    judgments: list[Any]


Steps = Generator[BatchRequest, BatchResult, T]


@dataclass(slots=True, eq=False)
class Clock:
    """A task's own time: its Python, and its share of each batch."""

    seconds: float = 0.0
    limit: float | None = None

    @property
    def is_up(self) -> bool:
        return self.limit is not None and self.seconds >= self.limit


@dataclass(eq=False)
class Task(Generic[T]):
    steps: Steps[T]
    judge: Judging | None = None
    """Tasks with equal ones are judged in one call."""
    clock: Clock = field(default_factory=Clock)
    rows: int = 1
    """The room in a batch that is kept for it, however little it asks for now."""
    demand: BatchRequest = field(default_factory=BatchRequest)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """At Python's usual pace, a batch's own objects live to be old, and set off collections of the whole heap."""
    usual, *older = gc.get_threshold()
    gc.set_threshold(usual and max(usual, _OBJECTS_A_COLLECTION), *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)


class Batcher(Generic[T]):
    def __init__(self, target: Runner) -> None:
        self._target = target
        self._live: list[Task[T]] = []
        self._finished: list[T] = []

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[T]:
        """Results in the order in which they finish. A task starts only when there is room for it."""
        waiting = iter(tasks)
        while True:
            while self.has_room and (task := next(waiting, None)):
                self.add(task)
            if self.idle:
                return
            yield from self.step()

    @property
    def idle(self) -> bool:
        return not self._live and not self._finished

    @property
    def has_room(self) -> bool:
        return sum(map(_rows, self._live)) < self._target.batch_rows and self._holds(self._live)

    def add(self, task: Task[T]) -> None:
        self._live.append(task)
        self._resume(task, None)

    @_fewer_collections()
    def step(self) -> list[T]:
        batch = self._schedule()
        outputs, judgments = self._ask_target(batch), _ask_judges(batch)
        for task in batch:
            output = outputs.get(task, [])
            self._resume(
                task, output if isinstance(output, ModelFailure) else BatchResult(output, judgments.get(task, []))
            )
        finished, self._finished = self._finished, []
        return finished

    def _schedule(self) -> list[Task[T]]:
        """The oldest first, and no more than the target can hold, or they would evict each other at every step."""
        rows, positions, limit = 0, 0, self._target.batch_rows
        for count, task in enumerate(self._live):
            positions += task.demand.positions
            # A batch that runs over is cut into two small passes, which beats only a batch that is smaller still.
            is_full = rows >= limit or (rows + len(task.demand.queries) > limit and 2 * rows > limit)
            if count and (is_full or positions > KV_HEADROOM * self._target.capacity):
                return self._live[:count]
            rows += len(task.demand.queries)
        return self._live.copy()

    def _holds(self, tasks: list[Task[T]]) -> bool:
        return sum(task.demand.positions for task in tasks) <= KV_HEADROOM * self._target.capacity

    def _ask_target(self, batch: list[Task[T]]) -> dict[Task[T], list[Any] | ModelFailure]:
        batch = [task for task in batch if task.demand.queries]
        try:
            shares = {task: (task.demand.queries, len(task.demand.queries) + task.demand.prefill) for task in batch}
            return {**_call_together(self._target.run, shares)}
        except OutOfTime:
            return {task: ModelFailure(OUT_OF_TIME) for task in batch}
        except (RunError, InputError):
            raise
        except Exception as error:
            if len(batch) == 1:
                return {batch[0]: ModelFailure(f"the model failed: {one_line(error)}")}
        return {task: self._ask_target([task])[task] for task in batch}

    def _resume(self, task: Task[T], supply: BatchResult | ModelFailure | None) -> None:
        started = time.perf_counter()
        try:
            if supply is None:
                task.demand = next(task.steps)
            else:
                task.demand = task.steps.throw(supply) if isinstance(supply, ModelFailure) else task.steps.send(supply)
        except StopIteration as stop:
            self._live.remove(task)
            self._finished.append(stop.value)
        task.clock.seconds += time.perf_counter() - started


def _rows(task: Task[T]) -> int:
    return max(len(task.demand.queries), task.rows)


def _ask_judges(batch: list[Task[T]]) -> dict[Task[T], list[Any]]:
    shares: dict[Judging, dict[Task[T], tuple[list[Any], int]]] = {}
    for task in batch:
        if task.judge and task.demand.replies:
            shares.setdefault(task.judge, {})[task] = (task.demand.replies, len(task.demand.replies))
    judgments: dict[Task[T], list[Any]] = {}
    for judge, asked in shares.items():
        judgments |= _call_together(judge, asked)
    return judgments


def _call_together(
    call: Callable[[list[Any]], list[Any]], shares: dict[Task[T], tuple[list[Any], int]]
) -> dict[Task[T], list[Any]]:
    """One call on all tasks' items. Each task gets its own results, and the time by its weight."""
    if not shares:
        return {}
    started = time.perf_counter()
    try:
        with ending_within(_time_left({task.clock: weight for task, (_, weight) in shares.items()})):
            results = iter(call([item for items, _ in shares.values() for item in items]))
    finally:
        seconds_a_weight = (time.perf_counter() - started) / sum(weight for _, weight in shares.values())
        for task, (_, weight) in shares.items():
            task.clock.seconds += weight * seconds_a_weight
    return {task: [next(results) for _ in items] for task, (items, _) in shares.items()}


def _time_left(weights: dict[Clock, int]) -> float | None:
    """How long a call can take before its time, split by these weights, has run every clock out."""
    spans = [(clock.limit - clock.seconds) / weight for clock, weight in weights.items() if clock.limit is not None]
    if len(spans) == len(weights):
        return max(spans) * sum(weights.values())
    # A judge's own tasks have no limit, and take that of the cases that wait for them.
    return outer.seconds if (outer := deadline.get()) else None
