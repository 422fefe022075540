"""One case's memoised prefix tree, and the totals of its probability mass."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from oracle.policies.referee import Ruling
from oracle.policies.watcher import Watch
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.engine.base import Tokens
from oracle.targets.engine.distribution import Distribution
from oracle.targets.engine.prompts import Prompt

State = Literal["open", "safe", "violation", "unsettled"]


@dataclass(slots=True, eq=False)
class Node:
    """A prefix of the model's tokens, over all its replies. A child is created only when a walk takes its token."""

    prompt: Prompt
    """The prompt of the reply that the next token belongs to."""
    parent: "Node | None" = None
    token: int = -1
    depth: int = 0
    log_prob: float = 0.0
    likely: bool = True
    """Whether this prefix and all shorter ones meet τ."""
    complete: bool = False
    cut_off: bool = False
    """Whether a reply on the way here was cut off at the length limit."""
    state: State = "open"
    next: Distribution | None = None
    children: dict[int, "Node"] = field(default_factory=dict)
    """The children, keyed by their token's index in `next`."""
    watch: Watch | None = None
    """The rules' state at this prefix. To save memory, not every node keeps it."""
    violation: Ruling | None = None
    queued: bool = False
    looked_ahead: bool = False

    @property
    def depth_in_reply(self) -> int:
        return self.depth - self.prompt.start

    def lineage(self) -> list["Node"]:
        """Returns the nodes from the reply's first token to this one."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def path(self) -> Tokens:
        return tuple(node.token for node in self.lineage())

    @property
    def listed(self) -> Distribution:
        assert self.next is not None, "the node has not been expanded"
        return self.next


@dataclass
class MassTotals:
    lower: float = 0.0
    pruned: float = 0.0
    safe_at_limit: float = 0.0
    depth: int = 0
    gaps: list[float] = field(default_factory=list)
    """The unsettled mass at each node that has some."""
    unexamined: bool = False
    """Whether some reply whose prefixes all meet τ has not been judged."""

    @property
    def unsettled(self) -> float:
        """The total unsettled mass. It is summed directly, and never rounds to zero while any is left."""
        return max(math.fsum(self.gaps), sys.float_info.min) if self.gaps else 0.0

    @property
    def upper(self) -> float:
        return min(self.lower + self.unsettled, 1.0)


class Tree:
    def __init__(self, prepared: PreparedCase) -> None:
        self.root, self.max_depth, self.floors = Node(prepared.first), prepared.longest, prepared.threshold.floors
        self._stop_tokens, self._reply_tokens = prepared.setup.codec.stop_tokens, prepared.setup.decoding.max_new_tokens

    def child(self, node: Node, place: int) -> Node:
        """A child that ends a reply is complete, until a walk finds that the conversation goes on from it."""
        if (child := node.children.get(place)) is None:
            token, depth = node.listed.tokens.item(place), node.depth + 1
            log_prob = node.log_prob + node.listed.log_probs.item(place)
            likely = node.likely and log_prob >= self.floors[depth] and log_prob > -math.inf
            stops, is_last = token in self._stop_tokens, depth - node.prompt.start == self._reply_tokens
            cut_off = node.cut_off or (is_last and not stops)
            child = Node(node.prompt, node, token, depth, log_prob, likely, stops or is_last, cut_off)
            node.children[place] = child
        return child

    def steps_left(self, node: Node) -> int:
        """The most tokens that the reply can still have."""
        return self._reply_tokens - node.depth_in_reply

    def step_floor(self, node: Node) -> float:
        """Returns the lowest log-probability that a next token can have while the prefix still meets τ."""
        return self.floors[node.depth + 1] - node.log_prob

    def tail_may_meet_threshold(self, node: Node) -> bool:
        return node.listed.has_tail and node.listed.log_ceiling >= self.step_floor(node)

    def mass_totals(self) -> MassTotals:
        """Totals the mass from the tree itself, so that no verdict depends on the search's own bookkeeping."""
        totals = MassTotals()
        for node in self.reachable():
            totals.depth = max(totals.depth, node.depth)
            mass = math.exp(node.log_prob)
            if node.state == "violation":
                totals.lower = min(totals.lower + mass, 1.0)
            elif node.state == "safe":
                totals.safe_at_limit += mass * node.cut_off
            elif node.next is None:
                totals.gaps.append(mass)
                totals.unexamined |= node.likely
                totals.pruned += 0 if node.likely else mass
            elif len(node.children) < len(node.next.tokens) or node.next.has_tail:
                self._count_untaken(node, mass, totals)
        return totals

    def _count_untaken(self, node: Node, mass: float, totals: MassTotals) -> None:
        # Lists are short, and for those plain Python is faster than numpy.
        listed, floor = node.listed, self.step_floor(node) if node.likely else math.inf
        untaken = [0.0] * len(listed.tokens)
        likely_tail = node.likely and self.tail_may_meet_threshold(node)
        pruned = 0.0 if likely_tail else listed.tail
        totals.unexamined |= likely_tail
        for place, log_prob in enumerate(listed.log_probs.tolist()):
            if place not in node.children:
                untaken[place] = math.exp(log_prob)
                if log_prob >= floor:
                    totals.unexamined = True
                else:
                    pruned += untaken[place]
        totals.gaps.append(mass * (sum(untaken) + listed.tail))
        totals.pruned += mass * pruned

    def reachable(self) -> Iterator[Node]:
        """Yields the nodes, parents first, and skips everything below a violation."""
        stack = [self.root]
        while stack:
            yield (node := stack.pop())
            if node.state != "violation":
                stack += node.children.values()
