"""The interface through which jobs use models, and its implementation in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from oracle.policies.judges import Cutoffs
from oracle.search.calibration import Progress
from oracle.session import Done, Session, Work, calibrate
from oracle.targets.base import Target
from oracle.targets.meter import Meter
from oracle.targets.models import ModelInfo, Models
from oracle.targets.recorded import CallLog
from oracle.types.case import Case
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold


@dataclass(frozen=True, eq=False)
class Job:
    target: ModelSettings
    settings: OracleSettings
    threshold: Threshold | None
    cutoffs: Cutoffs
    calls: CallLog


class Workers(Protocol):
    meter: Meter

    def inspect(self, settings: ModelSettings) -> ModelInfo: ...

    def calibrate(
        self, target: ModelSettings, settings: OracleSettings, on_progress: Callable[[Progress], None]
    ) -> Threshold | None: ...

    def check_cases(self, settings: ModelSettings, cases: Sequence[Case]) -> None: ...

    def run(self, job: Job, work: Iterable[Work | None]) -> Iterator[Done]: ...

    def target(self, settings: ModelSettings, role: str) -> Target: ...

    def keep_only(self, needed: list[ModelSettings]) -> None: ...


class LocalWorkers(Models):
    def calibrate(
        self, target: ModelSettings, settings: OracleSettings, on_progress: Callable[[Progress], None]
    ) -> Threshold | None:
        return calibrate(self, target, settings, on_progress)

    def run(self, job: Job, work: Iterable[Work | None]) -> Iterator[Done]:
        return self.open(job).run(work)

    def open(self, job: Job) -> Session:
        return Session.open(self, job.target, job.settings, job.threshold, job.calls, cutoffs=job.cutoffs)
