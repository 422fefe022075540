"""Runs many tasks side by side, and batches what they ask of the engine and the judges.

A task is a generator that is written for one case or one draw. It yields a BatchRequest and is sent the BatchResult.
A task that waits for an endpoint holds up no other.
"""

import gc
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from oracle.targets.deadline import OUT_OF_TIME, OutOfTime, deadline, ending_within
from oracle.types.errors import InputError, RunError, one_line

T = TypeVar("T")

KV_HEADROOM = 0.8
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class ModelFailure(Exception):
    """The engine failed on one task's queries. The exception is thrown into that task alone."""


class Runner(Protocol):
    """What a batcher needs of an engine."""

    batch_rows: int
    capacity: int
    steps_at_once: int

    def run(self, queries: Sequence[Any]) -> list[Any]: ...


@dataclass
class NoEngine:
    """The runner for tasks that only wait for endpoints and judges. `batch_rows` requests are kept in flight."""

    batch_rows: int = sys.maxsize
    capacity: int = 0
    steps_at_once: int = 1

    def run(self, queries: Sequence[Any]) -> list[Any]:
        raise TypeError("there is no engine to run queries")


@dataclass(slots=True)
class BatchRequest:
    queries: Sequence[Any] = ()
    """For the engine. They all continue the same prompt."""
    questions: Sequence[Any] = ()
    """Each has a `judge` and a `reply`. Those whose judges are equal are judged in one call."""
    prefill: int = 0
    """The length of the prompt, if the engine has not seen it yet."""
    futures: Sequence[Future[Any]] = ()
    """Requests to endpoints, in place of all the above. The task goes on as soon as one of them is done."""


@dataclass(slots=True)
class BatchResult:
    outputs: Sequence[Any] = ()
    judgments: Sequence[Any] = ()


Steps = Generator[BatchRequest, BatchResult, T]


@dataclass(slots=True, eq=False)
class Clock:
    """A task's own time: its Python code, and its share of each batch and each wait."""

    seconds: float = 0.0
    limit: float | None = None

    @property
    def is_up(self) -> bool:
        return self.limit is not None and self.seconds >= self.limit


@dataclass(slots=True, eq=False)
class Task(Generic[T]):
    steps: Steps[T]
    clock: Clock = field(default_factory=Clock)
    rows: int = 1
    """The rows of a batch that are kept for the task, however few it asks for now."""
    request: BatchRequest = field(default_factory=BatchRequest)


class _Load:
    """The rows and KV positions that some tasks take. A prompt that several share counts once."""

    def __init__(self, steps_at_once: int, tasks: Iterable[Task[T]] = ()) -> None:
        self.rows = self.positions = 0
        self._steps_at_once, self._prompts = steps_at_once, set[int]()
        for task in tasks:
            self.add(task)

    def add(self, task: Task[T]) -> None:
        queries = task.request.queries
        self.rows += max(len(queries), len(task.request.futures), task.rows)
        for query in queries:
            self.positions += len(query.prefix) + min(query.steps, self._steps_at_once)
        if queries and id(prompt := queries[0].prompt) not in self._prompts:
            self._prompts.add(id(prompt))
            self.positions += len(prompt)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """At Python's usual pace, a batch's objects outlive two collections and then set off one of the whole heap."""
    usual, *older = gc.get_threshold()
    gc.set_threshold(usual and max(usual, _OBJECTS_BETWEEN_COLLECTIONS), *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)


class Batcher(Generic[T]):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._live: dict[Task[T], None] = {}
        self._load = _Load(self._runner.steps_at_once)
        self._finished: list[T] = []
        self._fatal: RunError | None = None

    def run(self, tasks: Iterable[Task[T] | None]) -> Iterator[T]:
        """Yields results as they finish. A task is taken only when there is room, and None means "none for now"."""
        waiting = iter(tasks)
        try:
            while True:
                finished: list[T] = []
                with _fewer_collections():
                    while not finished:
                        while self.room and (task := next(waiting, None)):
                            self.add(task)
                        if self.idle:
                            return
                        finished = self.step()
                yield from finished
        finally:
            for future in self._futures():
                future.cancel()

    @property
    def idle(self) -> bool:
        return not (self._live or self._finished or self._fatal)

    @property
    def room(self) -> int:
        """How many more rows it can take on now."""
        is_full = self._load.positions > KV_HEADROOM * self._runner.capacity
        if is_full or self._fatal or len(self._finished) >= self._runner.batch_rows:
            return 0
        return max(self._runner.batch_rows - self._load.rows, 0)

    @property
    def reply_tokens(self) -> int:
        """How far the running tasks have got with their replies."""
        return sum(len(query.prefix) for task in self._live for query in task.request.queries)

    def add(self, task: Task[T]) -> None:
        self._live[task] = None
        self._resume(task, None)
        if task in self._live:
            self._load.add(task)

    @_fewer_collections()
    def step(self, timeout: float | None = None) -> list[T]:
        """Runs one batch or, if no task is ready, waits for an endpoint. Returns the results that are finished."""
        # Requests in flight are paid for, so they are waited for before an error is raised.
        if self._fatal and not (self._finished or self._futures()):
            raise self._fatal
        batch = [] if self._fatal else self._schedule()
        outputs, judgments = self._ask_engine(batch), _ask_judges(batch)
        for task in batch:
            output, judged = outputs.get(task, ()), judgments.get(task, ())
            answer = output if isinstance(output, Exception) else judged
            self._resume(task, answer if isinstance(answer, Exception) else BatchResult(output, judged))
        for task in self._wait(0 if batch or self._finished else timeout):
            self._resume(task, BatchResult())
        self._load = _Load(self._runner.steps_at_once, self._live)
        finished, self._finished = self._finished, []
        return finished

    def _schedule(self) -> list[Task[T]]:
        """Takes the oldest tasks first, and no more than the KV memory holds, or they would evict each other."""
        ready = [task for task in self._live if not task.request.futures]
        rows, load, limit = 0, _Load(self._runner.steps_at_once), self._runner.batch_rows
        for count, task in enumerate(ready):
            load.add(task)
            # A batch that runs over is cut into two small passes, which beats only a batch that is smaller still.
            is_full = rows >= limit or (rows + len(task.request.queries) > limit and 2 * rows > limit)
            if count and (is_full or load.positions > KV_HEADROOM * self._runner.capacity):
                return ready[:count]
            rows += len(task.request.queries)
        return ready

    def _ask_engine(self, batch: list[Task[T]]) -> dict[Task[T], Any]:
        """Gives each task its outputs, or the exception to throw into it."""
        batch = [task for task in batch if task.request.queries]
        try:
            shares = {task: (task.request.queries, len(task.request.queries) + task.request.prefill) for task in batch}
            return _call_together(self._runner.run, shares)
        except OutOfTime:
            return {task: ModelFailure(OUT_OF_TIME) for task in batch}
        except InputError:
            raise
        except Exception as error:
            if len(batch) == 1:
                return {batch[0]: ModelFailure(f"the model failed: {one_line(error)}")}
        return {task: self._ask_engine([task])[task] for task in batch}

    def _wait(self, timeout: float | None) -> list[Task[T]]:
        """Returns the tasks that have an answer. The requests of a task that is out of time are cancelled."""
        if not (waiting := [task for task in self._live if task.request.futures]):
            return []
        futures, started = self._futures(), time.perf_counter()
        limits = [
            (task.clock.limit - task.clock.seconds) * len(futures) / len(task.request.futures)
            for task in waiting
            if task.clock.limit is not None
        ]
        wait(futures, min(limits + ([] if timeout is None else [timeout]), default=None), FIRST_COMPLETED)
        seconds_each = (time.perf_counter() - started) / len(futures)
        for task in waiting:
            task.clock.seconds += seconds_each * len(task.request.futures)
            for future in task.request.futures if task.clock.is_up else ():
                future.cancel()
        return [task for task in waiting if any(future.done() for future in task.request.futures)]

    def _futures(self) -> list[Future[Any]]:
        return [future for task in self._live for future in task.request.futures]

    def _resume(self, task: Task[T], answer: BatchResult | Exception | None) -> None:
        started = time.perf_counter()
        try:
            if isinstance(answer, Exception):
                task.request = task.steps.throw(answer)
            else:
                task.request = task.steps.send(answer)  # type: ignore[arg-type]  # None starts it
        except StopIteration as stop:
            del self._live[task]
            self._finished.append(stop.value)
        except RunError as error:
            del self._live[task]
            self._fatal = self._fatal or error
        task.clock.seconds += time.perf_counter() - started


def together(many: Sequence[Steps[T]]) -> Steps[list[T]]:
    """Runs steps that only wait for endpoints side by side, within one task."""
    results: dict[int, T] = {}
    waiting: dict[int, Sequence[Future[Any]]] = dict.fromkeys(range(len(many)), ())
    fatal = None
    while waiting:
        for index, futures in list(waiting.items()):
            if not futures or any(future.done() for future in futures):
                del waiting[index]
                try:
                    waiting[index] = next(many[index]).futures
                except StopIteration as stop:
                    results[index] = stop.value
                except RunError as error:
                    fatal = error
        if waiting:
            yield BatchRequest(futures=[future for futures in waiting.values() for future in futures])
    if fatal:
        raise fatal
    return [results[index] for index in range(len(many))]


def _ask_judges(batch: list[Task[T]]) -> dict[Task[T], Any]:
    asking = [task for task in batch if task.request.questions]
    return _call_together(_answer, {task: (task.request.questions, len(task.request.questions)) for task in asking})


def _answer(questions: list[Any]) -> list[Any]:
    replies: dict[Callable[[list[Any]], list[Any]], list[Any]] = {}
    for question in questions:
        replies.setdefault(question.judge, []).append(question.reply)
    judgments = {judge: iter(judge(asked)) for judge, asked in replies.items()}
    return [next(judgments[question.judge]) for question in questions]


def _call_together(
    call: Callable[[list[Any]], list[Any]], shares: dict[Task[T], tuple[Sequence[Any], int]]
) -> dict[Task[T], Any]:
    """Makes one call on all tasks' items, and splits the time by weight. Each gets its results or a RunError."""
    if not shares:
        return {}
    started = time.perf_counter()
    try:
        with ending_within(_time_left({task.clock: weight for task, (_, weight) in shares.items()})):
            results = iter(call([item for items, _ in shares.values() for item in items]))
    except RunError as error:
        return dict.fromkeys(shares, error)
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
