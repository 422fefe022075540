"""Decides which walks are expanded in a round: the token budget, the KV memory, and the merging of duplicates."""

from dataclasses import dataclass, field

from oracle.search.state import Expand
from oracle.search.tree import Node


@dataclass
class TokenBudget:
    left: int
    """The tokens that this round may still spend."""

    def take(self, wanted: int, leaving: int) -> int:
        taken = max(min(wanted, self.left - leaving), 0)
        self.left -= taken
        return taken

    def promise(self, tokens: int) -> None:
        self.left -= tokens


@dataclass
class KvBudget:
    """Admits only as many walks as fit the KV cache together. More would keep evicting each other."""

    positions: float
    in_use: bool = False
    """Until this is set, a walk is admitted even if it does not fit, so that a round is never empty."""

    def admit(self, positions: int) -> bool:
        self.positions -= positions
        return self.positions >= 0 or not self.in_use


@dataclass
class Merged:
    """Merges the requests of walks that are at the same node into one query."""

    _fresh: dict[Node, Expand] = field(default_factory=dict)
    _repeats: dict[object, Expand] = field(default_factory=dict)

    def knows(self, need: Expand) -> bool:
        return need.cursor.node.next is not None or need.cursor.node in self._fresh

    def add(self, need: Expand) -> bool:
        """Adds a request, and returns whether it expands a new node."""
        if need.again:
            self._repeats.setdefault(need.cursor.node if need.seed is None else id(need), need)
        elif not self.knows(need):
            self._fresh[need.cursor.node] = need
            return True
        return False

    def needs(self) -> list[Expand]:
        return [*self._fresh.values(), *self._repeats.values()]
