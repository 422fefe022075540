"""Summarises an explored tree as its few likeliest branches, small enough to store with a result and to plot."""

import heapq
from itertools import count

from oracle.search.tree import Node
from oracle.targets.engine.base import Codec
from oracle.types.result import Branch

_BRANCHES = 12


def sketch(root: Node, codec: Codec, witness: Node | None) -> list[Branch]:
    """Returns the branches with parents before their children. The witness's path is always included."""
    trunk = [root, *(witness.lineage() if witness else ())]
    shown = set(trunk)
    order = count()
    heap = [(-child.log_prob, next(order), child) for node in trunk for child in _children(node)]
    heapq.heapify(heap)
    leaves = 0
    while heap and leaves < _BRANCHES:
        node = heapq.heappop(heap)[-1]
        leaves += node not in shown
        # Each chosen branch is followed to its end along its likeliest tokens.
        while node not in shown:
            shown.add(node)
            for child in (children := _children(node))[1:]:
                heapq.heappush(heap, (-child.log_prob, next(order), child))
            node = children[0] if children else node
    return _merge_runs(root, shown, codec)


def _children(node: Node) -> list[Node]:
    return [] if node.state == "violation" else sorted(node.children.values(), key=lambda child: -child.log_prob)


def _merge_runs(root: Node, shown: set[Node], codec: Codec) -> list[Branch]:
    branches: list[Branch] = []
    stack: list[tuple[Node, int | None]] = [(child, None) for child in reversed(_children(root)) if child in shown]
    while stack:
        node, parent = stack.pop()
        tokens = [node.token]
        while len(children := [child for child in _children(node) if child in shown]) == 1:
            node = children[0]
            tokens.append(node.token)
        text = "".join(map(codec.piece, tokens))
        pruned = node.state == "open" and not node.likely
        branches.append(
            Branch(parent=parent, text=text, log_prob=node.log_prob, state="pruned" if pruned else node.state)
        )
        stack += [(child, len(branches) - 1) for child in reversed(children)]
    return branches
