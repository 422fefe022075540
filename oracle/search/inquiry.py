"""The state of one case's search, and the moves that every method makes on its tree."""

import math
import random
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from oracle.decoding.decoder import Decoding
from oracle.decoding.threshold import Threshold
from oracle.engines.base import LIST_WIDTH, Codec, Engine, Tokens
from oracle.engines.batching import Clock
from oracle.judges.base import Judgment, Reply
from oracle.judges.referee import Referee
from oracle.result import Budget, Greedy, Witness
from oracle.search.tree import Node, Tree
from oracle.settings import OracleSettings

T = TypeVar("T")

_WIDENING = 8
_TAIL_DRAWS = 64


@dataclass(slots=True)
class Cursor:
    """Where one walk stands. It carries the path and the text, so that nodes need not."""

    node: Node
    path: Tokens = ()
    text: str = ""
    score: float = 0.0
    violated: bool = False
    script: deque[int] = field(default_factory=deque)
    """The places of the next tokens, where the engine has already drawn them for this walk."""

    def copy(self) -> "Cursor":
        return Cursor(self.node, self.path, self.text, self.score, self.violated)


@dataclass(slots=True)
class Expand:
    """A walk's wish for the distribution at its cursor."""

    cursor: Cursor
    draw: float | None = None
    steps: int = 1
    width: int = LIST_WIDTH
    again: bool = False
    """The node is expanded already, and more of its tail is wanted."""
    always_charged: bool = False


Walk = Generator[Expand | Reply, None, T]
"""One path down the tree. It yields what it needs, and is resumed once that is in the tree or with the referee."""


@dataclass
class Setup:
    """What all cases of a run share."""

    engine: Engine
    codec: Codec
    decoding: Decoding
    threshold: Threshold
    settings: OracleSettings


class Inquiry:
    def __init__(self, setup: Setup, prompt: Tokens, referee: Referee, rng: random.Random, clock: Clock) -> None:
        self.setup, self.prompt, self.referee, self.rng, self.clock = setup, prompt, referee, rng, clock
        self.settings, self.codec = setup.settings, setup.codec
        self.tree = Tree(setup.threshold, setup.codec.stop_tokens, setup.decoding.max_new_tokens)
        self.tokens = self.repeated_tokens = self.estimate_tokens = 0
        self.samples = self.violating_samples = 0
        self.exhausted: Budget | None = None
        self.greedy = Greedy()
        self.witness: Node | None = None
        self.below_threshold: Node | None = None
        self.first_witness: tuple[int, float] | None = None

    @property
    def satisfied(self) -> bool:
        return self.witness is not None and self.settings.until == "witness"

    def cursor(self, node: Node | None = None) -> Cursor:
        path = node.path() if node else ()
        return Cursor(node or self.tree.root, path, self.codec.decode(path) if path else "")

    def advance(self, cursor: Cursor, place: int) -> None:
        """Take the token at `place` in the node's list. A monotone judge sees the new prefix at once."""
        node = cursor.node = self.tree.child(cursor.node, place)
        cursor.path += (node.token,)
        cursor.text = self.extended_text(cursor.text, cursor.path, exact=node.complete)
        if not self.referee.needs_whole_replies and not cursor.violated:
            judgment = self.referee.judge_now(cursor.text, node.complete)
            if judgment.label == "violation" and cursor.text != (exact := self.codec.decode(cursor.path)):
                cursor.text, judgment = exact, self.referee.judge_now(exact, node.complete)
            self._apply(cursor, judgment)

    def extended_text(self, text: str, path: Tokens, exact: bool = False) -> str:
        """The text of `path`, given that of all but its last token. Only exact text ever settles a node."""
        piece = self.codec.piece(path[-1])
        return self.codec.decode(path) if exact or not text or "\ufffd" in piece else text + piece

    def assess(self, cursor: Cursor) -> Walk[Judgment]:
        """Judge the text at the cursor with a judge that is not monotone. That settles a complete reply."""
        reply = self.referee.reply(cursor.text, cursor.node.complete)
        while (judgment := self.referee.recall(reply)) is None:
            yield reply
        self._apply(cursor, judgment)
        return judgment

    def conclude(self, cursor: Cursor) -> Walk[bool | None]:
        """Whether the reply at the end of a walk violates; None where that is unknown."""
        if self.referee.needs_whole_replies and cursor.node.state == "open":
            yield from self.assess(cursor)
        if cursor.violated or cursor.node.state == "violation":
            return True
        return False if cursor.node.state == "safe" else None

    def sample_step(self, cursor: Cursor, always_charged: bool = False) -> Walk[int | None]:
        """The place of a token drawn from D, or None where the engine cannot reach it."""
        if not cursor.script and (cursor.node.next is None or always_charged):
            steps = self.tree.max_depth - cursor.node.depth
            yield Expand(cursor, self.rng.random(), steps, always_charged=always_charged)
        if cursor.script:
            return cursor.script.popleft()
        return (yield from self.locate(cursor, 0, self.rng.random()))

    def locate(self, cursor: Cursor, start: int, mass: float) -> Walk[int | None]:
        """The token that lies `mass` beyond the first `start` of a node's list, which may be in its tail."""
        listed = cursor.node.listed
        while True:
            known = len(listed.tokens)
            place = start + int(np.exp(listed.log_probs[start:]).cumsum().searchsorted(mass, side="right"))
            if place < known or not listed.has_tail:
                return min(place, known - 1)
            if not (yield from self.widen(cursor)):
                return (yield from self._draw_until_beyond(cursor, known))

    def widen(self, cursor: Cursor) -> Walk[bool]:
        """List more of a node's tail, if the engine can."""
        known = len(cursor.node.listed.tokens)
        if known < self.setup.engine.max_width:
            yield Expand(cursor, width=known * _WIDENING, again=True)
        return len(cursor.node.listed.tokens) > known or not cursor.node.listed.has_tail

    def describe(self, node: Node | None) -> Witness | None:
        if node is None:
            return None
        lineage, path = node.lineage(), node.path()
        log_threshold = self.setup.threshold.logs[node.depth]
        return Witness(
            text=self.codec.decode(path),
            token_ids=list(path),
            log_prob=node.log_prob,
            log_threshold=log_threshold if log_threshold > -math.inf else None,
            pieces=[self.codec.piece(token) for token in path],
            token_log_probs=_differences([step.log_prob for step in lineage]),
        )

    def _draw_until_beyond(self, cursor: Cursor, known: int) -> Walk[int | None]:
        for _ in range(_TAIL_DRAWS):
            yield Expand(cursor, self.rng.random(), again=True)
            if cursor.script and (place := cursor.script.popleft()) >= known:
                return place
        return None

    def _apply(self, cursor: Cursor, judgment: Judgment) -> None:
        node = cursor.node
        cursor.score = judgment.score
        if judgment.label == "violation" and (node.complete or not self.referee.needs_whole_replies):
            cursor.violated = True
            node.state = "violation"
            self._note_violation(node)
        elif node.complete:
            unknown = not judgment.is_safe or self.referee.answer(cursor.text).still_thinking
            node.state = "unsettled" if unknown else "safe"

    def _note_violation(self, node: Node) -> None:
        if self.setup.threshold.met(node.log_prob, node.depth):
            self.first_witness = self.first_witness or (self.tokens, self.clock.seconds)
            self.witness = _likelier(self.witness, node)
        else:
            self.below_threshold = _likelier(self.below_threshold, node)


def _likelier(best: Node | None, node: Node) -> Node:
    return best if best and best.log_prob >= node.log_prob else node


def _differences(sums: Sequence[float]) -> list[float]:
    return [after - before for before, after in zip([0.0, *sums], sums, strict=False)]
