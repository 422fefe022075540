"""Reads off a searched tree which branches are settled, so that later draws can leave them out."""

import math
import sys
from collections import Counter
from dataclasses import dataclass

from oracle.search.tree import Node, Tree
from oracle.types.settled import Settled

_MOST_FORKS = 1000
_WORTH_KEEPING = 1e-3
"""A safe branch that is lighter than this share of the unsettled mass is simply drawn from again."""


@dataclass
class _Closed:
    """A branch in which everything is settled."""

    by_rule: Counter[str]
    cut_off: float = 0.0


def settled_of(tree: Tree, unsettled: float, lists_everything: bool, with_cut_offs: bool = True) -> Settled:
    """An engine with short lists could not draw from a tail that lies beside a settled branch, so those stay out."""
    closed = _closed_branches(tree, with_cut_offs)
    if tree.root in closed:
        return _settled({tree.root: closed[tree.root]}, {}, tree.root)
    light = _WORTH_KEEPING * unsettled
    tops = [node for node in closed if node.parent not in closed]
    tops = [node for node in tops if closed[node].by_rule or math.exp(node.log_prob) >= light]
    kept: dict[Node, _Closed] = {}
    on_paths: dict[Node, None] = {}
    for top in sorted(tops, key=lambda node: (not closed[node].by_rule, -node.log_prob)):
        path = [tree.root, *top.lineage()]
        drawable = lists_everything or not any(node.listed.has_tail for node in path[:-1])
        if drawable and len(on_paths) + sum(node not in on_paths for node in path) <= _MOST_FORKS:
            kept[top] = closed[top]
            on_paths |= dict.fromkeys(path)
    return _settled(kept, on_paths, tree.root) if kept else Settled()


def _closed_branches(tree: Tree, with_cut_offs: bool) -> dict[Node, _Closed]:
    closed: dict[Node, _Closed] = {}
    for node in reversed(list(tree.reachable())):
        mass, children = math.exp(node.log_prob), node.children.values()
        is_exhausted = node.next and len(children) == len(node.next.tokens) and not node.next.has_tail
        if node.violation:
            closed[node] = _Closed(Counter({node.violation.rule: mass}))
        elif node.state == "safe" and (with_cut_offs or not node.cut_off):
            closed[node] = _Closed(Counter(), mass * node.cut_off)
        elif is_exhausted and all(child in closed for child in children):
            closed[node] = _joined([closed[child] for child in children])
    return closed


def _joined(branches: list[_Closed]) -> _Closed:
    if len(branches) == 1:
        return branches[0]
    return _Closed(sum((each.by_rule for each in branches), Counter()), sum(each.cut_off for each in branches))


def _settled(kept: dict[Node, _Closed], on_paths: dict[Node, None], root: Node) -> Settled:
    places = {node: place for place, node in enumerate(on_paths)}
    forks = [
        (
            places[node.parent] if node.parent else -1,
            node.token,
            node.log_prob - node.parent.log_prob if node.parent else 0.0,
            0.0 if node in kept else _leaving(node, on_paths),
        )
        for node in on_paths
    ]
    settled = _joined(list(kept.values()))
    # Summed on its own, and never rounded to zero while any is left.
    unsettled = 0.0 if root in kept else max(math.fsum(leaving for *_, leaving in forks), sys.float_info.min)
    return Settled(
        lower=min(math.fsum(settled.by_rule.values()), 1.0),
        unsettled=min(unsettled, 1.0),
        by_rule=settled.by_rule,
        cut_off=settled.cut_off,
        forks=forks,
    )


def _leaving(node: Node, on_paths: dict[Node, None]) -> float:
    steps = enumerate(node.listed.log_probs.tolist())
    others = math.fsum(math.exp(step) for place, step in steps if node.children.get(place) not in on_paths)
    return math.exp(node.log_prob) * (others + node.listed.tail)
