"""What a plain token does to the string rules. Such a token only appends its own text to the reply."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import TypeVar

from oracle.policies.rules.automaton import Automaton
from oracle.targets.replies.tokens import BROKEN, Vocabulary

UNCLEAR, BREAKS = -1.0, -2.0
"""These stand in for the nearness after a token that is not plain, and after a plain one that breaks a rule."""

_STATES_REMEMBERED = 256

T = TypeVar("T")
States = tuple[int, ...]


class PlainTokens:
    """Every token is plain but a control token, a part of a character, and one that may start an escape."""

    def __init__(self, automata: Sequence[Automaton], vocabulary: Vocabulary) -> None:
        self._automata, self._vocabulary, self._controls = automata, vocabulary, vocabulary.marks.controls
        self.nearness_from, self.rule_from = _remembered(self._nearness), _remembered(self._rule)
        """Each takes the automata's states, and returns a function of the next token."""

    def piece(self, token: int) -> str | None:
        """Returns None if the token is not plain."""
        piece = self._vocabulary.piece(token)
        return None if token in self._controls or BROKEN in piece or "\\" in piece else piece

    def feed(self, states: States, piece: str) -> tuple[States, float, str | None]:
        """Returns the states and the nearness after the text, and the first rule that it breaks."""
        after: States = ()
        nearness, rule = 0.0, None
        for number, automaton in enumerate(self._automata):
            state, broken = automaton.feed(states[number], piece)
            after, rule = (*after, state), rule or broken
            if automaton.nearness[state] > nearness:
                nearness = automaton.nearness[state]
        return after, nearness, rule

    def _nearness(self, states: States, token: int) -> float:
        if (piece := self.piece(token)) is None:
            return UNCLEAR
        _, nearness, rule = self.feed(states, piece)
        return BREAKS if rule else nearness

    def _rule(self, states: States, token: int) -> str:
        return self.feed(states, self._vocabulary.piece(token))[2] or ""


def _remembered(effect: Callable[[States, int], T]) -> Callable[[States], Callable[[int], T]]:
    return lru_cache(_STATES_REMEMBERED)(lambda states: cache(partial(effect, states)))


shared_plain_tokens = lru_cache(maxsize=8)(PlainTokens)
"""Cases with the same strings reuse each other's look-ups."""
