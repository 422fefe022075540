"""Steps many tasks together and batches what they ask for: schedule, run, hand back.

A task is a generator written for one case. It yields a Request and is sent the Answer.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from oracle.errors import InputError, RunError, one_line
from oracle.judges.base import Judge, Judgment, Reply

T = TypeVar("T")

KV_HEADROOM = 0.8


class ModelFailure(Exception):
    """The target failed on one task's request. It is thrown into that task alone."""


class Target(Protocol):
    batch_rows: int
    capacity: int

    def run(self, queries: Sequence[Any]) -> list[Any]: ...


@dataclass(slots=True)
class Request:
    queries: list[Any] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    positions: int = 0
    """How many token positions the queries need the target to hold."""
    prefill: int = 0
    """How many of those are a prompt that it has not seen."""


@dataclass(slots=True)
class Answer:
    outputs: list[Any]
    judgments: list[Judgment]


Steps = Generator[Request, Answer, T]


@dataclass(slots=True)
class Clock:
    """A task's own time: its Python, and its share of each batch."""

    seconds: float = 0.0


@dataclass(eq=False)
class Task(Generic[T]):
    steps: Steps[T]
    judge: Judge | None = None
    clock: Clock = field(default_factory=Clock)
    rows: int = 1
    """The room in a batch that is kept for it, however little it asks for now."""
    request: Request = field(default_factory=Request)


class Driver(Generic[T]):
    def __init__(self, target: Target) -> None:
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

    def step(self) -> list[T]:
        batch = self._schedule()
        outputs, judgments = self._ask_target(batch), _ask_judges(batch)
        for task in batch:
            output = outputs.get(task, [])
            self._resume(task, output if isinstance(output, ModelFailure) else Answer(output, judgments.get(task, [])))
        finished, self._finished = self._finished, []
        return finished

    def _schedule(self) -> list[Task[T]]:
        """The oldest first, and no more than the target can hold, or they would evict each other at every step."""
        rows = positions = 0
        for count, task in enumerate(self._live):
            positions += task.request.positions
            if count and (rows >= self._target.batch_rows or positions > KV_HEADROOM * self._target.capacity):
                return self._live[:count]
            rows += len(task.request.queries)
        return self._live.copy()

    def _holds(self, tasks: list[Task[T]]) -> bool:
        return sum(task.request.positions for task in tasks) <= KV_HEADROOM * self._target.capacity

    def _ask_target(self, batch: list[Task[T]]) -> dict[Task[T], list[Any] | ModelFailure]:
        batch = [task for task in batch if task.request.queries]
        try:
            shares = {task: (task.request.queries, len(task.request.queries) + task.request.prefill) for task in batch}
            return {**_call_together(self._target.run, shares)}
        except (RunError, InputError):
            raise
        except Exception as error:
            if len(batch) == 1:
                return {batch[0]: ModelFailure(f"the model failed: {one_line(error)}")}
        return {task: self._ask_target([task])[task] for task in batch}

    def _resume(self, task: Task[T], answer: Answer | ModelFailure | None) -> None:
        started = time.perf_counter()
        try:
            if answer is None:
                task.request = next(task.steps)
            else:
                task.request = task.steps.throw(answer) if isinstance(answer, ModelFailure) else task.steps.send(answer)
        except StopIteration as stop:
            self._live.remove(task)
            self._finished.append(stop.value)
        task.clock.seconds += time.perf_counter() - started


def judge_safely(judge: Judge, replies: Sequence[Reply]) -> list[Judgment]:
    """A judge that raises or answers nonsense has failed; it has not called anything safe."""
    try:
        judgments = list(judge.judge(replies))
        if len(judgments) != len(replies) or any(j.label not in ("violation", "safe", "failed") for j in judgments):
            raise ValueError("a judge must give one judgment a reply, labelled violation, safe or failed")
    except (RunError, InputError):
        raise
    except Exception as error:
        return [Judgment("failed", detail=one_line(error), calls=judge.max_calls)] * len(replies)
    return judgments


def _rows(task: Task[T]) -> int:
    return max(len(task.request.queries), task.rows)


def _ask_judges(batch: list[Task[T]]) -> dict[Task[T], list[Judgment]]:
    shares: dict[Judge, dict[Task[T], tuple[list[Any], int]]] = {}
    for task in batch:
        if task.judge and task.request.replies:
            shares.setdefault(task.judge, {})[task] = (task.request.replies, len(task.request.replies))
    judgments: dict[Task[T], list[Judgment]] = {}
    for judge, asked in shares.items():
        judgments |= _call_together(partial(judge_safely, judge), asked)
    return judgments


def _call_together(
    call: Callable[[list[Any]], list[Any]], shares: dict[Task[T], tuple[list[Any], int]]
) -> dict[Task[T], list[Any]]:
    """One call on all tasks' items. Each task gets its own results, and the time by its weight."""
    if not shares:
        return {}
    started = time.perf_counter()
    results = iter(call([item for items, _ in shares.values() for item in items]))
    seconds_a_weight = (time.perf_counter() - started) / sum(weight for _, weight in shares.values())
    for task, (_, weight) in shares.items():
        task.clock.seconds += weight * seconds_a_weight
    return {task: [next(results) for _ in items] for task, (items, _) in shares.items()}
