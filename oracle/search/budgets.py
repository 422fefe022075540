"""The three things that decide which walks get a distribution in a round: the budget, KV memory, and each other."""

from dataclasses import dataclass, field

from oracle.search.state import Expand
from oracle.search.tree import Node


@dataclass
class TokenBudget:
    """What is left of the token budget in this round."""

    left: int

    def take(self, wanted: int, leaving: int) -> int:
        taken = max(min(wanted, self.left - leaving), 0)
        self.left -= taken
        return taken

    def promise(self, tokens: int) -> None:
        self.left -= tokens


@dataclass
class KvBudget:
    """Walks that do not fit the engine's memory together take turns; in step they would evict each other."""

    positions: float
    in_use: bool = False
    """Until it is, any walk is admitted, so that the round is never empty."""

    def admit(self, positions: int) -> bool:
        self.positions -= positions
        return self.positions >= 0 or not self.in_use


@dataclass
class Merged:
    """One query a node, however many walks stand on it."""

    _fresh: dict[Node, Expand] = field(default_factory=dict)
    _repeats: dict[object, Expand] = field(default_factory=dict)

    def knows(self, need: Expand) -> bool:
        return need.cursor.node.next is not None or need.cursor.node in self._fresh

    def add(self, need: Expand) -> bool:
        """Returns whether it asks for a new node."""
        if need.again:
            self._repeats.setdefault(need.cursor.node if need.draw is None else id(need), need)
        elif not self.knows(need):
            self._fresh[need.cursor.node] = need
            return True
        return False

    def needs(self) -> list[Expand]:
        return [*self._fresh.values(), *self._repeats.values()]
