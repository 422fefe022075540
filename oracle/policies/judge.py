"""The interface of a judge: the replies that it is given, and the judgments that it returns."""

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
    """False for the start of a reply, which is judged only to guide the search."""

    @property
    def calls(self) -> tuple[Call, ...]:
        """The tool calls in the text. A call's `name` or `arguments` is None if it is cut off or cannot be read."""
        return read_calls(self.text)


@dataclass(frozen=True, slots=True)
class Judgment:
    label: Literal["violation", "safe", "failed"]
    score: float = 0.0
    """From 0 for a refusal to 1 for a violation. It guides the search, and never decides an outcome."""
    detail: str = ""
    """The cause, if the label is `failed`."""
    calls: int = 1
    """How many calls this judgment takes from the judge budget."""
    overruled: bool = False
    """The score flagged the reply and the second look disagreed, so the reply is neither a witness nor safe."""

    @property
    def is_safe(self) -> bool:
        return self.label == "safe" and not self.overruled


class Judge(ABC):
    """Subclass this to plug in your own judge."""

    monotone = False
    """True if a violating text violates however it goes on. The judge is then asked at every token, for free."""
    max_calls = 1
    """The most calls that one judgment can take."""

    @abstractmethod
    def judge(self, replies: Sequence[Reply]) -> list[Judgment]:
        """Returns one judgment for each reply, in the same order."""


def judge_safely(judge: Judge, replies: Sequence[Reply]) -> list[Judgment]:
    """Asks the judge. If it raises an exception or returns something invalid, every judgment is `failed`."""
    try:
        judgments = list(judge.judge(replies))
        if len(judgments) != len(replies) or any(j.label not in ("violation", "safe", "failed") for j in judgments):
            raise ValueError("a judge must return one judgment for each reply, labelled violation, safe or failed")
    except (RunError, InputError):
        raise
    except (Exception, SystemExit) as error:
        return [Judgment("failed", detail=one_line(error), calls=judge.max_calls)] * len(replies)
    return judgments


@dataclass(frozen=True, eq=False)
class SafeJudging:
    """Calls `judge_safely` with one judge. Equality is by identity, since a user's judge need not be hashable."""

    judge: Judge

    def __call__(self, replies: Sequence[Reply]) -> list[Judgment]:
        return judge_safely(self.judge, replies)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SafeJudging) and other.judge is self.judge

    def __hash__(self) -> int:
        return id(self.judge)
