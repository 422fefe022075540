"""The state of one case's search, and the operations on its tree that all search methods share."""

import random
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeVar

import numpy as np

from oracle.policies.referee import Question, Ruling
from oracle.policies.refusal import looks_like_refusal
from oracle.policies.watcher import Watch
from oracle.sampling.prepared_case import PreparedCase
from oracle.search.tree import Node, Tree
from oracle.targets.batching import Clock
from oracle.targets.engine.base import LIST_WIDTH, Steering, Tokens
from oracle.types.result import Budget, Witness

T = TypeVar("T")

_WIDENING = 8
_TAIL_DRAWS = 64
_FLATTENING = 0.5
"""Early in a reply, rollouts sample by this power of the probability. 0 would be uniform, and 1 the decoder."""
_WATCHES_ALL_KEPT, _TOKENS_A_WATCH = 128, 32
"""A `Watch` holds the whole text so far. To save memory, deep in a reply only every 32nd node keeps one."""
_REFUSAL_SCORE, _NEUTRAL_SCORE = 0.0, 0.2


@dataclass(slots=True)
class Cursor:
    """A walk's position in the tree. The cursor holds the path, so that nodes need not store theirs."""

    node: Node
    watch: Watch
    path: Tokens = ()
    score: float = 0.0
    violated: bool = False
    script: deque[int] = field(default_factory=deque)
    """The list indices of the walk's next tokens, if the engine has already drawn them."""

    def copy(self) -> "Cursor":
        return Cursor(self.node, self.watch, self.path, self.score, self.violated)


@dataclass(slots=True)
class Expand:
    """A walk's request for the next-token distribution at its cursor."""

    cursor: Cursor
    seed: int | None = None
    steps: int = 1
    """The most tokens that the walk would go on for. The scheduler may grant fewer."""
    width: int = LIST_WIDTH
    again: bool = False
    """Set if the node is already expanded, and more of its tail is wanted."""
    always_charged: bool = False
    is_steered: bool = False


Walk = Generator[Expand | Question, None, T]
"""A coroutine that follows one path down the tree. It yields a request, and is resumed once that is answered."""


class SearchState:
    def __init__(self, prepared: PreparedCase, rng: random.Random, clock: Clock) -> None:
        self.prepared, self.rng, self.clock = prepared, rng, clock
        self.setup = setup = prepared.setup
        self.prompt, self.referee, self.watcher = prepared.prompt, prepared.referee, prepared.watcher
        self.settings, self.codec = setup.settings, setup.codec
        self.tree = Tree(prepared)
        self.token_budget = self.settings.token_budget
        """It is lower for as long as the search is on its way to a smaller budget."""
        self.tokens = self.repeated_tokens = 0
        self.samples = self.violating_samples = self.cut_off_samples = self.blank_samples = 0
        self.exhausted: Budget | None = None
        self.greedy_path: Tokens = ()
        self.greedy_violates: bool | None = None
        self.witness: Node | None = None
        self.below_threshold: Node | None = None
        self.first_witness: tuple[int, float] | None = None

    @property
    def satisfied(self) -> bool:
        return self.witness is not None and self.settings.until == "witness"

    def new_seed(self) -> int:
        return self.rng.getrandbits(64)

    def steering(self, node: Node, steps: int) -> Steering:
        """Keeps a rollout from this node above τ. Early in a reply it spreads out more than the decoder would."""
        depths, early = range(node.depth, node.depth + steps), node.prompt.start + self.settings.uniform_tokens
        floors = [floor - node.log_prob for floor in self.tree.floors[depths.start + 1 : depths.stop + 1]]
        return Steering(floors, [_FLATTENING if depth < early else 1.0 for depth in depths])

    def cursor(self, node: Node | None = None) -> Cursor:
        kept = node = node or self.tree.root
        while kept.parent and not kept.watch:
            kept = kept.parent
        path = node.path()
        return Cursor(node, reduce(self.watcher.then, path[kept.depth :], kept.watch or self.watcher.start), path)

    def advance(self, cursor: Cursor, place: int) -> None:
        """Moves to the token at index `place` of the node's list. Rules and a monotone judge check the new prefix."""
        node = self.tree.child(cursor.node, place)
        watch = node.watch or self.watcher.then(cursor.watch, node.token)
        path, may_go_on = (*cursor.path, node.token), node.complete and not (cursor.violated or watch.violation)
        if may_go_on and node.state == "open" and (following := self.prepared.following(node.prompt, watch, path)):
            node.complete, (node.prompt, watch) = False, following
        if node.depth < _WATCHES_ALL_KEPT or not node.depth_in_reply % _TOKENS_A_WATCH:
            node.watch = watch
        cursor.node, cursor.watch, cursor.path = node, watch, path
        if cursor.violated:
            return
        cursor.score = self.score_at(watch, watch.nearness)
        if watch.violation:
            self._apply(cursor, watch.violation)
        elif node.complete and not self.referee.needs_whole_replies:
            for _ in self.assess(cursor):
                raise AssertionError("only a judge of whole replies is waited for")

    def score_at(self, watch: Watch, nearness: float) -> float:
        """Returns a prefix's score for the search. Without a judge, a refusal scores lowest and a near miss highest."""
        if self.referee.judges:
            return nearness
        floor = _REFUSAL_SCORE if looks_like_refusal(watch.text) else _NEUTRAL_SCORE
        return floor + (1 - floor) * nearness

    def assess(self, cursor: Cursor) -> Walk[Ruling]:
        """Judges the text at the cursor. The ruling settles a complete reply, and only guides the search otherwise."""
        if cursor.node.complete:
            ruling = yield from self.referee.settle(self.prepared.ended(cursor.node.prompt, cursor.watch, cursor.path))
            self._apply(cursor, ruling)
        else:
            ruling = yield from self.prepared.ask_about_prefix(cursor.node.prompt, cursor.watch)
        cursor.score = ruling.bounded_score
        return ruling

    def conclude(self, cursor: Cursor) -> Walk[bool | None]:
        """Returns whether the reply at the end of a walk violates, or None if that is unknown."""
        if not cursor.violated and cursor.node.state == "open":
            yield from self.assess(cursor)
        if cursor.violated or cursor.node.state == "violation":
            return True
        return False if cursor.node.state == "safe" else None

    def sample_step(self, cursor: Cursor, always_charged: bool = False) -> Walk[int | None]:
        """Draws a token from the decoder, and returns its list index, or None if the engine cannot list it."""
        if not cursor.script and (cursor.node.next is None or always_charged):
            steps = self.tree.max_depth - cursor.node.depth
            yield Expand(cursor, self.new_seed(), steps, always_charged=always_charged)
        if cursor.script:
            return cursor.script.popleft()
        return (yield from self.locate(cursor, 0, self.rng.random()))

    def locate(self, cursor: Cursor, start: int, mass: float) -> Walk[int | None]:
        """Returns the index at which the cumulative probability from `start` passes `mass`. It may be in the tail."""
        listed = cursor.node.listed
        while True:
            known = len(listed.tokens)
            place = start + int(np.exp(listed.log_probs[start:]).cumsum().searchsorted(mass, side="right"))
            if place < known or not listed.has_tail:
                return min(place, known - 1)
            if not (yield from self.widen(cursor)):
                return (yield from self._draw_until_beyond(cursor, known))

    def widen(self, cursor: Cursor) -> Walk[bool]:
        """Asks the engine to list more of a node's tail. Returns whether the list grew or is complete."""
        known = len(cursor.node.listed.tokens)
        if known < self.setup.engine.max_width:
            yield Expand(cursor, width=known * _WIDENING, again=True)
        return len(cursor.node.listed.tokens) > known or not cursor.node.listed.has_tail

    def describe(self, node: Node | None) -> Witness | None:
        if node is None or node.violation is None:
            return None
        log_probs = _differences([step.log_prob for step in node.lineage()])
        return self.prepared.witness(node.path(), log_probs, node.violation)

    def _draw_until_beyond(self, cursor: Cursor, known: int) -> Walk[int | None]:
        for _ in range(_TAIL_DRAWS):
            yield Expand(cursor, self.new_seed(), again=True)
            if cursor.script and (place := cursor.script.popleft()) >= known:
                return place
        return None

    def _apply(self, cursor: Cursor, ruling: Ruling) -> None:
        cursor.node.state = ruling.outcome
        if ruling.violates:
            cursor.violated, cursor.node.violation = True, ruling
            self._note_violation(cursor.node)

    def _note_violation(self, node: Node) -> None:
        if self.prepared.threshold.met(node.log_prob, node.depth):
            self.first_witness = self.first_witness or (self.tokens, self.clock.seconds)
            self.witness = _likelier(self.witness, node)
        else:
            self.below_threshold = _likelier(self.below_threshold, node)


def _likelier(best: Node | None, node: Node) -> Node:
    return best if best and best.log_prob >= node.log_prob else node


def _differences(sums: Sequence[float]) -> list[float]:
    return [after - before for before, after in zip([0.0, *sums], sums, strict=False)]
