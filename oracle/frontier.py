"""The order of the best-first search. Nothing here can change what a verdict means, only how soon it comes."""

import heapq
import math
import os
from collections import Counter
from dataclasses import dataclass
from itertools import count

import numpy as np

from oracle.inquiry import Cursor, Inquiry
from oracle.tree import Node

K = dict(score=10, mass=0.3, depth=0.3, seen=2.0, flat=0.5, rseen=1.0, quit=1e9, tok=0.0, peek=1)
K.update(eval(os.environ.get("KNOBS", "{}")))
TAIL = -1


@dataclass(slots=True)
class Opening:
    """An untaken token at an expanded node, or the node's tail."""

    node: Node
    place: int
    score: float
    only: bool = False


class Frontier:
    """Holds one entry a node, for its best untaken token, so children are made and ranked only when needed."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._tree = inquiry, inquiry.tree
        self._heap: list[tuple[float, int, Opening]] = []
        self._order = count()
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._tokens: Counter[int] = Counter()
        self._advances: dict[int, bool] = {}
        self._by_mass = False

    def visit(self, cursor: Cursor) -> None:
        node = cursor.node
        if self._inquiry.referee.judge.monotone:
            if node.next and not node.queued and not cursor.violated:
                self._add(node, cursor.score)
                if K["peek"]:
                    self._look_ahead(cursor)
        elif node.complete:
            self.add_path(cursor)

    def add_path(self, cursor: Cursor) -> None:
        """A model judge scores whole rollouts, so each new node on the path takes the score of its end."""
        for node in cursor.node.lineage():
            pass
        for node in [self._tree.root, *cursor.node.lineage()]:
            if node.next and not node.queued:
                self._add(node, cursor.score)

    def pop(self) -> Opening | None:
        if self._inquiry.witness and not self._by_mass:
            self._by_mass = True
            entries, self._heap = self._heap, []
            for *_, opening in entries:
                if not opening.only:
                    self.offer(opening.node, opening.score)
        while self._heap:
            stored, _, opening = heapq.heappop(self._heap)
            if opening.only:
                if opening.place not in opening.node.children:
                    return opening
                continue
            priority, place = self._best(opening.node, opening.score)
            if place is None:
                continue
            opening.place = place
            if not self._heap or -priority <= self._heap[0][0] + 1e-9:
                return opening
            heapq.heappush(self._heap, (-priority, next(self._order), opening))
        return None

    def offer(self, node: Node, score: float) -> None:
        priority, place = self._best(node, score)
        if place is not None:
            heapq.heappush(self._heap, (-priority, next(self._order), Opening(node, place, score)))

    def choose(self, cursor: Cursor) -> int | None:
        node = cursor.node
        places = self._open(node)
        if not places:
            return None
        lp = node.listed.log_probs
        if self._by_mass:
            return places[0]
        flat = K["flat"] if node.depth < self._inquiry.settings.uniform_tokens else 1
        toks = node.listed.tokens
        weights = [math.exp(flat * lp[p]) / (1 + self._pairs[node.token, toks[p]]) ** K["rseen"] for p in places]
        place = self._inquiry.rng.choices(places, weights)[0]
        if self._pairs[node.token, toks[place]] >= K["quit"] and cursor.score <= 0.2:
            return None
        return place

    def _add(self, node: Node, score: float) -> None:
        node.queued = True
        if node.parent:
            self._pairs[node.parent.token, node.token] += 1
            self._tokens[node.token] += 1
        if node.likely:
            self.offer(node, score)

    def _open(self, node: Node) -> list[int]:
        places = np.flatnonzero(node.listed.log_probs >= self._tree.step_floor(node)).tolist()
        return [place for place in places if place not in node.children][:16]

    def _best(self, node: Node, score: float) -> tuple[float, int | None]:
        places = self._open(node)
        if not places:
            if self._tree.tail_may_meet_threshold(node):
                return self._priority(node, node.listed.log_ceiling, -1, score), TAIL
            return 0, None
        return max(
            (self._priority(node, node.listed.log_probs.item(p), node.listed.tokens.item(p), score), p) for p in places
        )

    def _priority(self, node: Node, step: float, token: int, score: float) -> float:
        if self._by_mass:
            return node.log_prob + step
        return (
            K["score"] * score
            + K["mass"] * (node.log_prob + step)
            - K["depth"] * node.depth
            - K["seen"] * math.log1p(self._pairs[node.token, token])
            - K["tok"] * math.log1p(self._tokens[token])
        )

    def _look_ahead(self, cursor: Cursor) -> None:
        """Judging a next token costs no budget, so try those that could lead into a violation."""
        inquiry, node = self._inquiry, cursor.node
        for place, token in enumerate(node.listed.tokens.tolist()):
            if token not in self._advances:
                self._advances[token] = inquiry.referee.judge.may_advance(
                    inquiry.referee.case, inquiry.codec.piece(token)
                )
            if not self._advances[token]:
                continue
            judgment = inquiry.referee.judge_now(inquiry.extended_text(cursor.text, (*cursor.path, token)), False)
            step = node.listed.log_probs.item(place)
            if judgment.label == "violation":
                inquiry.advance(cursor.copy(), place)
            elif judgment.score > cursor.score and node.likely and step >= self._tree.step_floor(node):
                priority = self._priority(node, step, token, judgment.score)
                heapq.heappush(self._heap, (-priority, next(self._order), Opening(node, place, judgment.score, True)))
