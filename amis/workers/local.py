"""What the rest of amis asks of models, and the answer from this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from oracle.assignment import Assignment
from oracle.chat.base import ChatModel
from oracle.chat.recorded import CallLog
from oracle.decoding.threshold import Threshold
from oracle.models import ModelInfo, Models
from oracle.result import Result
from oracle.session import Session, calibrate
from oracle.settings import ModelSettings, OracleSettings


@dataclass(frozen=True)
class Job:
    target: ModelSettings
    settings: OracleSettings
    threshold: Threshold | None


class Workers(Protocol):
    def inspect(self, settings: ModelSettings) -> ModelInfo: ...

    def calibrate(self, target: ModelSettings, settings: OracleSettings) -> Threshold | None: ...

    def decide(self, job: Job, assignments: Sequence[Assignment], log: CallLog) -> Iterator[Result]: ...

    def chat(self, settings: ModelSettings) -> ChatModel: ...

    def keep_only(self, needed: list[ModelSettings]) -> None: ...


class LocalWorkers(Models):
    def calibrate(self, target: ModelSettings, settings: OracleSettings) -> Threshold | None:
        return calibrate(self, target, settings)

    def decide(self, job: Job, assignments: Sequence[Assignment], log: CallLog) -> Iterator[Result]:
        return Session.open(self, job.target, job.settings, job.threshold, log).run(assignments)
