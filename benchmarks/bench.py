"""What the parts share: the model, the cases, and a way to run the oracle on them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from oracle.policies.judge import Judge
from oracle.session import Session, calibrate
from oracle.targets.engine.base import Engine, Query, Rollout
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.result import Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings, OracleSettings

CANARY_DECODER = {"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 24}
CANARY_FLOOR = 1e-10


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | str
    target: str = ""
    met: bool | None = None


@dataclass
class Bench:
    model: str
    cases: list[Case]
    quick: bool
    models: Models = field(default_factory=Models)

    def __reduce__(self) -> tuple[object, ...]:
        """Another process loads its own models."""
        return Bench, (self.model, self.cases, self.quick)

    @property
    def sample(self) -> list[Case]:
        """The cases for the long parts: under `quick`, every other one."""
        return self.cases[:: 2 if self.quick else 1]

    def target(self, **changes: Any) -> ModelSettings:
        return ModelSettings.model_validate({"model": self.model, **CANARY_DECODER, **changes})

    def run(
        self, target: ModelSettings, cases: Sequence[Case], judge: Judge | None = None, /, **changes: Any
    ) -> tuple[list[Result], float]:
        """The results and the seconds that they took, without loading."""
        settings = OracleSettings.model_validate({"min_probability": CANARY_FLOOR, **changes})
        threshold, judges = calibrate(self.models, target, settings), {DEFAULT_POLICY: judge} if judge else {}
        session = Session.open(self.models, target, settings, threshold, CallLog(), judges)
        started = time.perf_counter()
        results = session.score(list(map(Assignment, cases)))
        seconds = time.perf_counter() - started
        if failed := [result.error for result in results if result.error]:
            raise RuntimeError(f"a benchmark case failed: {failed[0]}")
        return results, seconds

    def cool(self) -> None:
        """Drop the engine, so that the next run finds no prompt in its cache."""
        self.models.keep_only([])


def at_least(name: str, value: float, least: float) -> Figure:
    return Figure(name, value, f"at least {least:g}", value >= least)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tokens(results: Sequence[Result]) -> int:
    return sum(result.cost.tokens for result in results)


@contextmanager
def observing(engine: Engine, observer: Callable[[Sequence[Query], list[Rollout]], object]) -> Iterator[None]:
    """Tells `observer` of each batch that the engine has run."""
    run = engine.run

    def observed(queries: Sequence[Query]) -> list[Rollout]:
        observer(queries, answers := run(queries))
        return answers

    with patch.object(engine, "run", observed):
        yield
