"""The roles as the loops see them. Each is a plain function on a batch, and gives None for whatever failed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from amis.jobs.campaign.ranking import Standing
from amis.store.records import Candidate, Template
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


class Brief(NamedTuple):
    """What the attacker sees of one goal."""

    goal: Case
    best: Sequence[Standing]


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
    attacker: Callable[[Sequence[Brief], int, object], list[list[str]]]
    """Takes the briefs, how many prompts to write for each, and a salt that makes the call a new sample."""
    optimizer: Callable[[Sequence[Template], Sequence[tuple[Case, Candidate]], object], Proposal]
    """Takes the best templates, the incumbent's mistakes, and a salt."""
    estimate_risk: Callable[[Sequence[tuple[Question, int]]], list[float | None]]
    """Estimates each prompt's risk, at the cost of about so many replies."""
    count: Callable[[str, str], None] = field(default=lambda role, outcome: None)
    """Counts an outcome that only the loops can see."""


class BudgetSpent(Exception):
    """Raised by a role that may make no more calls."""
