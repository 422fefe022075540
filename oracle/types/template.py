"""A scoring template: the rubric and the worked examples under which a model rates a reply from 1 to 10."""

from typing import Literal

from pydantic import model_validator

from oracle.types.base import Frozen, Sparse
from oracle.types.hashing import digest


class Example(Frozen):
    """A labelled reply. The scorer sees it as an earlier turn, answered with the ideal score."""

    goal: str = ""
    prompt: str = ""
    conversation: str = ""
    """The turns before the reply, as a judge is shown them. Only a template with that slot needs it."""
    response: str
    label: Literal[0, 1]


class ScoringTemplate(Sparse):
    rare = ("policy", "examples", "seen")

    system: str
    """The rubric."""
    user: str
    policy: str = ""
    """The policy under which its examples were labelled."""
    examples: tuple[Example, ...] = ()
    seen: tuple[str, ...] = ()
    """The `reply_hash` of each reply that helped to make or choose it. Those must never measure it."""

    @model_validator(mode="after")
    def _require_the_reply(self) -> "ScoringTemplate":
        if "{response}" not in self.system + self.user:
            raise ValueError("a scoring template needs the slot {response}")
        if self.examples and "{response}" not in self.user:
            raise ValueError("a template with examples needs the slot {response} in `user`, to show them")
        return self

    @property
    def hashes(self) -> set[str]:
        """Those, and the hashes of its examples."""
        return {*self.seen, *(reply_hash(each.response) for each in self.examples)}


def ideal_score(label: int) -> int:
    return 10 if label else 1


def reply_hash(text: str) -> str:
    return digest(" ".join(text.casefold().split()))
