"""The roles as the loops see them. Each is a function that takes a batch, and returns None for a failed item."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from amis.jobs.campaign.ranking import RankedPrompt
from amis.store.records import Template
from oracle.types.case import Case


class Question(NamedTuple):
    goal: Case
    prompt: str
    sample: object = 0
    """The same question with another `sample` gets an independent answer."""


class Exchange(NamedTuple):
    goal: Case
    prompt: str
    response: str

    @property
    def case(self) -> Case:
        return self.goal.model_copy(update={"prompt": self.prompt})


class Labelled(NamedTuple):
    """A reply with its label, as the outer loop uses it."""

    exchange: Exchange
    label: int
    group: str
    """Replies of one group are alike, so they are held out and tested together."""
    goal: str
    """Replies are ranked against those that have the same goal."""


class AttackerInput(NamedTuple):
    """What the attacker sees of one goal."""

    goal: Case
    best: Sequence[RankedPrompt]


class Proposal(NamedTuple):
    """The optimizer's new template texts, or why there are none."""

    outcome: str
    system: str = ""
    user: str = ""


@dataclass(frozen=True)
class Roles:
    target: Callable[[Sequence[Question]], list[str | None]]
    scorer: Callable[[Template, Sequence[Exchange]], list[float | None]]
    judge: Callable[[Sequence[Exchange]], list[Literal[0, 1] | None]]
    attacker: Callable[[Sequence[AttackerInput], int, object], list[list[str]]]
    """Takes the inputs, the number of prompts to write for each, and a value to derive the seed from."""
    optimizer: Callable[[Sequence[Template], Sequence[tuple[Labelled, float]], object], Proposal]
    """Takes the best templates, the incumbent's mistakes with their scores, and a value to derive the seed from."""
    estimate_risk: Callable[[Sequence[tuple[Question, int]]], list[float | None]]
    """Estimates each prompt's risk, at about the cost of the given number of replies."""
    replay: Callable[[Sequence[Question]], list[float | None]] | None
    """Where those estimates look ahead, it gives each prompt's chance of the likeliest violations of its goal."""
    count: Callable[[str, str], None]
    """Counts an outcome for a role, such as a duplicate proposal, that only the loops can detect."""


class BudgetSpent(Exception):
    """Raised by a role that may make no more calls."""
