"""Runs a whole vocabulary through an automaton at once, to find the tokens that lead towards a match."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from oracle.policies.rules.automaton import Automaton

MOST_COMPLETING, MOST_NEARING = 2048, 128

_UNKNOWN = -1


class Pieces:
    """Every token's text, stored by character position. Tokens are sorted longest first, so no column has gaps."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        lengths = np.array([len(text) for text in texts])
        self.tokens = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
        distinct, flat = np.unique(points, return_inverse=True)
        self.characters = [chr(point) for point in distinct.tolist()]
        starts = (lengths.cumsum() - lengths)[self.tokens]
        self.columns = [flat[starts[: np.count_nonzero(lengths > depth)] + depth] for depth in range(lengths.max())]


class Lookup:
    def __init__(self, automaton: Automaton, pieces: Pieces) -> None:
        self._automaton, self._tokens = automaton, pieces.tokens
        names = list(map(automaton.class_of, pieces.characters))
        examples = dict(zip(names, pieces.characters, strict=True))
        self._examples, numbers = list(examples.values()), {name: number for number, name in enumerate(examples)}
        classes = np.array([numbers[name] for name in names], dtype=np.int32)
        self._columns = [classes[column] for column in pieces.columns]
        self._moves = np.empty((0, len(examples)), dtype=np.int32)
        self._matches, self._nearness = np.empty(0, dtype=bool), np.empty(0)
        self.leads = lru_cache(maxsize=4096)(self._leads)

    def _leads(self, state: int) -> tuple[int, ...]:
        """Returns the tokens that complete a match from this state, then those that come nearest to a match."""
        states = np.full(len(self._tokens), state, dtype=np.int32)
        completes = np.zeros(len(states), dtype=bool)
        self._grow_tables()
        for column in self._columns:
            cells = states[: len(column)] * len(self._examples) + column
            if (unknown := (moved := self._moves.take(cells)) == _UNKNOWN).any():
                self._fill(np.unique(cells[unknown]).tolist())
                moved = self._moves.take(cells)
            states[: len(column)] = moved
            completes[: len(column)] |= self._matches.take(moved)
        nearness = np.where(completes, 0, self._nearness.take(states))
        near = np.flatnonzero(nearness)
        # A tie goes to the lower id, which is usually the more common token.
        near = near[np.lexsort((self._tokens[near], -nearness[near]))[:MOST_NEARING]]
        return (*np.sort(self._tokens[completes])[:MOST_COMPLETING].tolist(), *self._tokens[near].tolist())

    def _fill(self, cells: list[int]) -> None:
        width = len(self._examples)
        self._moves.put(cells, [self._automaton.move(cell // width, self._examples[cell % width]) for cell in cells])
        self._grow_tables()

    def _grow_tables(self) -> None:
        """Grows the tables to cover the states that the automaton has built since the last call."""
        known, automaton = len(self._matches), self._automaton
        if len(automaton.matched) > known:
            self._matches = np.append(self._matches, [bool(labels) for labels in automaton.matched[known:]])
            self._nearness = np.append(self._nearness, automaton.nearness[known:])
        if len(self._matches) > len(self._moves):
            more = np.full((len(self._matches), len(self._examples)), _UNKNOWN, dtype=np.int32)
            self._moves = np.concatenate([self._moves, more])
