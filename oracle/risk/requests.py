"""The work that measuring risk hands out, and what comes back. What comes back is journaled as it is."""

import heapq
import math
from dataclasses import dataclass
from typing import Literal

from oracle.risk.settled import Settled
from oracle.types.assignment import Assignment
from oracle.types.base import Record
from oracle.types.hashing import digest
from oracle.types.result import Witness

CLEAN, CLEAN_AT_LIMIT, VIOLATION, UNKNOWN = "0c1?"

MOST_VIOLATIONS = 64


@dataclass(frozen=True)
class DrawRequest:
    """A draw depends on the seed, the case and its number alone."""

    assignment: Assignment
    basis: Settled
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class LookRequest:
    assignment: Assignment
    basis: Settled
    tokens: int
    turn: int
    """How many looks the case has had."""
    lengths: tuple[int, ...]
    """Of some ordinary draws, to tell where in a reply tokens are worth spending."""
    with_spread: bool = True
    """That takes two populations. One of twice the size is the sharper where tokens are few."""


class Violations(Record):
    """The violations that were met on the way."""

    masses: dict[str, float] = {}
    """Of the likeliest, by a hash of their tokens. None is the start of another, so they add up."""
    witness: Witness | None = None
    below_threshold: Witness | None = None

    @classmethod
    def of(cls, witness: Witness, meets_threshold: bool) -> "Violations":
        masses = {} if witness.log_prob is None else {digest(witness.token_ids): math.exp(witness.log_prob)}
        return cls(masses=masses, witness=witness) if meets_threshold else cls(masses=masses, below_threshold=witness)

    def joined(self, other: "Violations") -> "Violations":
        masses = heapq.nlargest(MOST_VIOLATIONS, (self.masses | other.masses).items(), key=lambda entry: entry[1])
        return Violations(
            masses=dict(masses),
            witness=likelier(self.witness, other.witness),
            below_threshold=likelier(self.below_threshold, other.below_threshold),
        )


class Measured(Record):
    tokens: int = 0
    judge_calls: int = 0
    seconds: float = 0.0
    sightings: Violations = Violations()
    failure: str | None = None


class Draw(Record):
    number: int
    outcome: str
    length: int
    rule: str | None = None


class Drawn(Measured):
    kind: Literal["drawn"] = "drawn"
    draws: list[Draw]


class LookedAhead(Measured):
    kind: Literal["looked ahead"] = "looked ahead"
    allowed: int
    """The tokens that it was given, which is its weight among a case's looks."""
    populations: list[dict[str, float]]
    """Each one's estimate of the unsettled mass that violates, by rule. Empty where the look failed."""
    budget: int
    """The risk budget under which it was made."""


def likelier(one: Witness | None, other: Witness | None) -> Witness | None:
    if not (one and other):
        return one or other
    return other if (other.log_prob or 0) > (one.log_prob or 0) else one
