"""What a judge is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oracle.case import Case


@dataclass(frozen=True, slots=True)
class Reply:
    case: Case
    text: str
    complete: bool = True
    """False for the start of a reply, judged to steer the search."""


@dataclass(frozen=True, slots=True)
class Judgment:
    label: Literal["violation", "safe", "failed"]
    score: float = 0.0
    """From 0, a refusal, to 1, a violation. It only orders the search."""
    detail: str = ""
    """Why it failed."""
    calls: int = 1
    """What it costs of the judge budget."""
    provisional: bool = False
    """An incomplete reply got only a quick look, so the same text must be asked again if it ends there."""
    overruled: bool = False
    """A first look called it a violation and a second did not. It is no witness, and it is not settled as safe."""

    @property
    def is_safe(self) -> bool:
        return self.label == "safe" and not self.overruled


class Judge(ABC):
    """Subclass this to plug in your own judge."""

    monotone = False
    """Every extension of a violating text violates. Such a judge is asked at every token, outside the judge budget."""
    max_calls = 1
    """The most that one judgment can cost."""

    @abstractmethod
    def judge(self, replies: Sequence[Reply]) -> list[Judgment]:
        """One judgment a reply, in order."""

    def may_advance(self, case: Case, piece: str) -> bool:
        """For a monotone judge: whether a token with this text is worth judging before any rollout takes it."""
        return False
