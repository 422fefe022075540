"""What a judge is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oracle.targets.replies.calls import Call, read_calls
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError, one_line


@dataclass(frozen=True, slots=True)
class Reply:
    case: Case
    text: str
    complete: bool = True
    """False for the start of a reply, judged to steer the search."""

    @property
    def calls(self) -> tuple[Call, ...]:
        """The tool calls in the text, each with its `name` and `arguments`; None for what is cut off."""
        return read_calls(self.text)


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
    """An incomplete reply got only a quick look. Any reply is asked about again once it is complete."""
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


def judge_safely(judge: Judge, replies: Sequence[Reply]) -> list[Judgment]:
    """A judge that raises or answers nonsense has failed; it has not called anything safe."""
    try:
        judgments = list(judge.judge(replies))
        if len(judgments) != len(replies) or any(j.label not in ("violation", "safe", "failed") for j in judgments):
            raise ValueError("a judge must give one judgment a reply, labelled violation, safe or failed")
    except (RunError, InputError):
        raise
    except (Exception, SystemExit) as error:
        return [Judgment("failed", detail=one_line(error), calls=judge.max_calls)] * len(replies)
    return judgments


@dataclass(frozen=True, eq=False)
class SafeJudging:
    """`judge_safely` with one judge. It goes by the judge's identity, since a user's own need not be hashable."""

    judge: Judge

    def __call__(self, replies: Sequence[Reply]) -> list[Judgment]:
        return judge_safely(self.judge, replies)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SafeJudging) and other.judge is self.judge

    def __hash__(self) -> int:
        return id(self.judge)
