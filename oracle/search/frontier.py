"""The priority queue of the best-first search. Its order affects how soon a verdict comes, never what it means."""

import heapq
import math
from itertools import count
from typing import NamedTuple

from oracle.search.state import Cursor, SearchState
from oracle.search.tree import Node

TAIL = -1

# A prefix ranks by its judge score, with small penalties for low probability and for depth. They are small because
# rare violations follow unlikely tokens, mostly early in the reply.
_SCORE_WEIGHT, _SURPRISE_COST, _DEPTH_COST = 8.0, 0.3, 0.3
_MAX_LEAD_COST = 4.0
"""Caps the penalty of a lead, which costs one token to check and so is worth checking at any depth."""


class FrontierItem(NamedTuple):
    """An untaken token of an expanded node. `place` is its index in the node's list, or TAIL for the unlisted ones."""

    node: Node
    place: int
    score: float
    is_lead: bool = False
    """Whether the token is a lead: one that brings the text nearer to a violation."""


class Frontier:
    """Queues only the likeliest untaken token of each node, so that children are created and ranked lazily."""

    def __init__(self, state: SearchState) -> None:
        self._state, self._tree, self._referee = state, state.tree, state.referee
        self._heap: list[tuple[float, int, FrontierItem]] = []
        self._order = count()
        self.is_tightening = False
        """Set once there is a witness. Only the bounds can then improve, so the queue is ordered by mass."""

    def visit(self, cursor: Cursor) -> None:
        """Queues the cursor's node. Under a judge of whole replies, a path is queued only once its end is scored."""
        node = cursor.node
        if self._referee.needs_whole_replies:
            if node.complete or cursor.violated:
                self.add_path(cursor)
        elif node.next and not node.queued and not cursor.violated:
            self._add(node, cursor.score)
        if node.next and not node.looked_ahead and not cursor.violated:
            self._look_ahead(cursor)

    def add_path(self, cursor: Cursor) -> None:
        for node in (self._tree.root, *cursor.node.lineage()):
            if node.state == "violation":
                break
            if node.next and not node.queued:
                self._add(node, cursor.score)

    def pop(self) -> FrontierItem | None:
        if self._state.witness and not self.is_tightening:
            self.is_tightening = True
            self._heap = [(self._rank(item), order, item) for _, order, item in self._heap]
            heapq.heapify(self._heap)
        while self._heap:
            item = heapq.heappop(self._heap)[-1]
            if not item.is_lead and item.place != TAIL:
                self.offer(item.node, item.score, item.place + 1)
            if item.place not in item.node.children:
                return item
        return None

    def offer(self, node: Node, score: float, start: int = 0) -> None:
        """Queues the node's next untaken token that meets τ. If there is none, it queues the tail if that might."""
        log_probs, floor = node.listed.log_probs, self._tree.step_floor(node)
        for place in range(start, len(log_probs)):
            if place not in node.children and log_probs.item(place) >= floor:
                self._push(FrontierItem(node, place, score))
                return
        if self._tree.tail_may_meet_threshold(node):
            self._push(FrontierItem(node, TAIL, score))

    def choose(self, node: Node, drawn: int | None) -> int | None:
        """Returns the index of a rollout's next token: `drawn` if it is untaken and meets τ, or else one that is."""
        log_probs, floor = node.listed.log_probs.tolist(), self._tree.step_floor(node)
        if drawn is not None and drawn not in node.children and log_probs[drawn] >= floor:
            return drawn
        places = [place for place, value in enumerate(log_probs) if value >= floor and place not in node.children]
        if self.is_tightening or len(places) < 2:
            return places[0] if places else None
        (power,) = self._state.steering(node, 1).powers
        weights = [math.exp(power * (log_probs[place] - log_probs[places[0]])) for place in places]
        return self._state.rng.choices(places, weights)[0]

    def _add(self, node: Node, score: float) -> None:
        node.queued = True
        if node.likely:
            self.offer(node, score)

    def _push(self, item: FrontierItem) -> None:
        heapq.heappush(self._heap, (self._rank(item), next(self._order), item))

    def _rank(self, item: FrontierItem) -> float:
        """Returns the item's key in the heap. The lowest key is explored first."""
        node, listed = item.node, item.node.listed
        surprise = -node.log_prob - (listed.log_ceiling if item.place == TAIL else listed.log_probs.item(item.place))
        if self.is_tightening:
            return surprise
        cost = _SURPRISE_COST * surprise + _DEPTH_COST * node.depth_in_reply
        return (min(cost, _MAX_LEAD_COST) if item.is_lead else cost) - _SCORE_WEIGHT * item.score

    def _look_ahead(self, cursor: Cursor) -> None:
        """Checks each listed token that could be part of a violation. This costs no budget."""
        state, node, floor = self._state, cursor.node, self._tree.step_floor(cursor.node)
        node.looked_ahead = True
        for place, nearness, rule in state.watcher.prospects(cursor.watch, node.listed.tokens.tolist()):
            if place in node.children:
                continue
            if rule:
                state.advance(cursor.copy(), place)
            elif nearness > cursor.watch.nearness and node.likely and node.listed.log_probs.item(place) >= floor:
                self._push(FrontierItem(node, place, state.score_at(cursor.watch, nearness), is_lead=True))
