"""A draw is one ordinary sample of a case, with its number and its outcome. These are its request and its record."""

import heapq
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

from oracle.types.assignment import Assignment
from oracle.types.base import Record
from oracle.types.errors import RunError
from oracle.types.hashing import digest
from oracle.types.reasons import Reason
from oracle.types.result import Witness
from oracle.types.settled import Settled
from oracle.types.transcript import Transcript

CLEAN, CLEAN_AT_LIMIT, VIOLATION, UNKNOWN = "0c1?"

MOST_VIOLATIONS = 64

Outcome = tuple[str, Reason | None]
"""One of the four characters above and, if the draw is unknown, the reason."""


@dataclass(frozen=True, eq=False)
class DrawRequest:
    """On an engine, a draw depends only on the run's seed, the case and the number."""

    assignment: Assignment
    settled: Settled
    """The settled branches that the draw leaves out."""
    number: int
    was_launched: bool = False
    """It was requested before, by a process that did not live to store it."""


class Violations(Record):
    """The violating replies that were met while measuring the risk."""

    masses: dict[str, float] = {}
    """The probabilities of the likeliest, by a hash of their tokens. None is a prefix of another, so they add up."""
    witness: Witness | None = None
    below_threshold: Witness | None = None

    @classmethod
    def of(cls, witness: Witness, meets_threshold: bool) -> "Violations":
        masses = {} if witness.log_prob is None else {digest(witness.token_ids): math.exp(witness.log_prob)}
        return cls(masses=masses, witness=witness) if meets_threshold else cls(masses=masses, below_threshold=witness)

    @classmethod
    def joined(cls, many: Iterable["Violations | None"]) -> "Violations":
        found = list(filter(None, many))
        masses = {key: mass for each in found for key, mass in each.masses.items()}
        return cls(
            masses=dict(heapq.nlargest(MOST_VIOLATIONS, masses.items(), key=lambda entry: entry[1])),
            witness=reduce(likelier, (each.witness for each in found), None),
            below_threshold=reduce(likelier, (each.below_threshold for each in found), None),
        )

    @property
    def shown(self) -> Witness | None:
        return self.witness or self.below_threshold


class Measurement(Record):
    """What a draw and a look ahead both report."""

    tokens: int = 0
    """What it is charged against the risk budget."""
    judge_calls: int = 0
    seconds: float = 0.0
    violations: Violations | None = None
    failure: str | None = None


class Draw(Measurement):
    number: int
    outcome: str
    length: int
    """The tokens up to its violation or, without one, to its end."""
    rule: str | None = None
    turn: int | None = None
    """In a conversation, the number of the reply that violates."""
    reason: Reason | None = None
    """Why the outcome is unknown. The draws of earlier releases have none."""
    transcript: Transcript | None = None
    if_dismissed: Outcome | None = None
    """The outcome once a person has found no violation in the reply, where that is another one."""
    policies: dict[str, "Draw"] = {}
    """With named policies, what each one made of the reply. The outcome above is then the worst of theirs."""

    def under(self, policy: str) -> "Draw":
        return self.policies.get(policy, self)

    @staticmethod
    def worst(draws: Iterable["Draw"]) -> "Draw":
        return max(draws, key=lambda each: (each.outcome == VIOLATION, each.outcome == UNKNOWN))

    def with_policies(self, policies: Mapping[str, "Draw"]) -> "Draw":
        worst = self.worst(policies.values())
        own = {"outcome": worst.outcome, "reason": worst.reason, "rule": worst.rule, "turn": worst.turn}
        return self.model_copy(update=own | {"policies": dict(policies), "violations": None, "if_dismissed": None})


@dataclass(frozen=True)
class Undelivered:
    """Stands in for a draw that met an error which stops the run, such as an exhausted quota. It can be made later."""

    error: RunError


def likelier(one: Witness | None, other: Witness | None) -> Witness | None:
    if not (one and other):
        return one or other
    return other if (other.log_prob or 0) > (one.log_prob or 0) else one
