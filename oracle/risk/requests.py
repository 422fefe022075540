"""The request for a look ahead, and the record of what it found."""

from dataclasses import dataclass

from oracle.sampling.draws import Measurement
from oracle.targets.engine.base import Tokens
from oracle.types.assignment import Assignment
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settled import Settled


@dataclass(frozen=True, eq=False)
class LookRequest:
    assignment: Assignment
    settled: Settled
    """The settled branches that the look leaves out."""
    tokens: int
    turn: int
    """How many looks the case has had."""
    lengths: tuple[int, ...]
    """The lengths of some ordinary draws, which tell where in a reply tokens are worth spending."""
    with_spread: bool = True
    """A spread takes two populations. One of twice the size is sharper where tokens are few."""
    continues_witness: bool = False
    """The violation that it finds will be shown, so the rest of that reply is wanted."""
    policy: str | None = None
    """With None it looks for violations of any of the case's policies."""
    known: tuple[Tokens, ...] = ()
    """Violating replies to another prompt, none a prefix of another. Given these, it only adds up their chances."""


class Look(Measurement):
    allowed: int
    """The tokens that it was given, which is its weight among a case's looks."""
    populations: list[dict[str, float]]
    """Each population's estimate of the unsettled mass that violates, by rule. It is empty if the look failed."""
    budget: int
    """The risk budget under which it was made."""
    continuation_tokens: int = 0
    policy: str = DEFAULT_POLICY
