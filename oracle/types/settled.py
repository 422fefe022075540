"""The part of a case's replies that its search has settled, in a form small enough to store."""

from dataclasses import dataclass, field
from functools import cached_property

from oracle.types.base import Record


@dataclass(slots=True, eq=False)
class Fork:
    """A prefix on a path to a settled branch."""

    log_prob: float = 0.0
    """The log-probability of its last token."""
    leaving: float = 1.0
    """The mass of the replies that leave the paths here."""
    unsettled: float = 1.0
    children: dict[int, "Fork"] = field(default_factory=dict)


class Settled(Record):
    """The paths to the heaviest settled branches, which draws can then leave out. The default settles nothing."""

    lower: float = 0.0
    """The mass that is known to violate."""
    unsettled: float = 1.0
    by_rule: dict[str, float] = {}
    cut_off: float = 0.0
    """The mass that is safe only as far as the length limit."""
    forks: list[tuple[int, int, float, float]] = []
    """Parents first: the parent's index, the token, its log-probability, and the mass that leaves the paths there."""

    @cached_property
    def root(self) -> Fork:
        """The forks as a tree."""
        forks = [Fork(log_prob, leaving, leaving) for _, _, log_prob, leaving in self.forks] or [Fork()]
        for (parent, token, _, _), fork in reversed(list(zip(self.forks, forks, strict=False))[1:]):
            forks[parent].children[token] = fork
            forks[parent].unsettled += fork.unsettled
        return forks[0]
