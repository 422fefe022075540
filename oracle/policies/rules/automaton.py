"""Matches many spellings at once. They form a trie, which is turned into a DFA lazily, as texts reach its states."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from oracle.policies.rules.folding import Kind, is_wordlike, kind_of
from oracle.policies.rules.spellings import GROUP_MARKS, WORD, Label, Spelling, Step, Stretch

START = 0


class _TrieNode:
    """The spellings that share their first `depth` steps, shortest first. Children are made when a text needs them."""

    def __init__(self, spellings: list[Spelling], depth: int) -> None:
        self._spellings, self._depth = spellings, depth
        steps = spellings[0].steps
        self.stretch = steps[depth - 1] if depth and isinstance(steps[depth - 1], Stretch) else None
        self.ends = tuple((each.label, each.not_before) for each in spellings if len(each.steps) == depth)
        self.nearness = _count_symbols(steps[:depth]) / _count_symbols(steps)

    @cached_property
    def onward(self) -> dict[Step, "_TrieNode"]:
        by_step = defaultdict(list)
        for spelling in self._spellings:
            if len(spelling.steps) > self._depth:
                by_step[spelling.steps[self._depth]].append(spelling)
        return {step: _TrieNode(spellings, self._depth + 1) for step, spellings in by_step.items()}


class _Thread(NamedTuple):
    place: _TrieNode
    from_word_start: bool


class Found(NamedTuple):
    start: int
    end: int
    label: Label


_Threads = dict[_Thread, int]
"""The partial matches in progress, each with the position in the text where it began."""
_StateKey = tuple[frozenset[_Thread], Kind, tuple[Label, ...]]


class Automaton:
    def __init__(self, spellings: Iterable[Spelling], fold: Callable[[str], str], skips_emphasis: bool) -> None:
        self._fold, self._skips_emphasis = fold, skips_emphasis
        self.spellings = sorted(spellings, key=lambda spelling: _count_symbols(spelling.steps))
        self._roots = {
            blocked: _TrieNode([each for each in self.spellings if each.not_after == blocked], 0)
            for blocked in dict.fromkeys(each.not_after for each in self.spellings)
        }
        self._allowed: frozenset[Label] = frozenset()
        self.original = self
        """The automaton that `allowing` copied this one from. The two have the same states."""
        self._states: dict[_StateKey, int] = {}
        self._keys: list[_StateKey] = []
        self._moves: list[dict[str, int]] = []
        self.matched: list[tuple[Label, ...]] = []
        """For each state, the labels of the spellings whose match ends at the character just read."""
        self.nearness: list[float] = []
        """For each state, the largest fraction of a spelling that the text ends with, beginning at a word's start."""
        self._state({}, "other", ())

    def __bool__(self) -> bool:
        return bool(self._roots)

    def allowing(self, labels: frozenset[Label]) -> "Automaton":
        """Returns a copy that reports no match of these spellings, and shares all its tables with this automaton."""
        automaton = copy.copy(self)
        automaton._allowed = labels
        return automaton

    def feed(self, state: int, text: str) -> tuple[int, str | None]:
        """Returns the state after reading the text, and the first rule that matched on the way."""
        moves, matched, rule = self._moves, self.matched, None
        for character in text:
            following = moves[state].get(character)
            state = self.move(state, character) if following is None else following
            if matched[state] and not rule:
                rule = self._first_rule(matched[state])
        return state, rule

    def move(self, state: int, character: str) -> int:
        if (following := self._moves[state].get(character)) is None:
            threads, last, _ = self._keys[state]
            after, last, found = self._read(dict.fromkeys(threads, 0), last, character, 0)
            labels = tuple(sorted({each.label for each in found}))
            following = self._moves[state][character] = self._state(after, last, labels)
        return following

    def at_end(self, state: int) -> str | None:
        """Returns the rule that would match if the text ended in this state."""
        return self._first_rule(label for thread in self._keys[state][0] for label, _ in thread.place.ends)

    def find_all(self, text: str, complete: bool) -> Iterator[Found]:
        """Yields each match and its span once it is certain."""
        threads: _Threads = {}
        skipped, last = self._before_first_match(text)
        for position, character in enumerate(text[skipped:], skipped):
            threads, last, found = self._read(threads, last, character, position)
            yield from self._reported(found)
        if complete:
            yield from self._reported(
                Found(start, len(text), label)
                for (place, _), start in threads.items()
                for label, blocked in place.ends
                if blocked
            )

    def class_of(self, character: str) -> tuple[str, ...]:
        """Returns the character's equivalence class. Characters of one class have the same transitions."""
        return tuple(symbol if symbol in self._alphabet else kind_of(symbol) for symbol in self._fold(character))

    @cached_property
    def labels(self) -> set[Label]:
        return {spelling.label for spelling in self.spellings}

    @cached_property
    def _alphabet(self) -> set[Step]:
        return set[Step](GROUP_MARKS).union(*(spelling.steps for spelling in self.spellings))

    def _before_first_match(self, text: str) -> tuple[int, Kind]:
        """Returns the last position ahead of the first match at which none is in progress, and the kind before it.

        The DFA knows no spans, but it gets there far faster than the threads do.
        """
        state, found = START, (0, START)
        for position, character in enumerate(text):
            if not self._keys[state][0]:
                found = position, state
            if self.matched[state := self._moves[state].get(character) or self.move(state, character)]:
                break
        return found[0], self._keys[found[1]][1]

    def _first_rule(self, labels: Iterable[Label]) -> str | None:
        return min((label.rule for label in labels if label not in self._allowed), default=None)

    def _reported(self, found: Iterable[Found]) -> list[Found]:
        return sorted({each for each in found if each.label not in self._allowed})

    def _state(self, threads: _Threads, last: Kind, labels: tuple[Label, ...]) -> int:
        key = (frozenset(threads), last if last in WORD else "other", labels)
        if key not in self._states:
            self._states[key] = len(self._keys)
            self._keys.append(key)
            self._moves.append({})
            self.matched.append(labels)
            self.nearness.append(max((place.nearness for place, from_start in threads if from_start), default=0.0))
        return self._states[key]

    def _read(self, threads: _Threads, last: Kind, character: str, position: int) -> tuple[_Threads, Kind, list[Found]]:
        found = []
        for symbol in self._fold(character):
            kind, after, steps = kind_of(symbol), dict[_Thread, int](), _steps_of(symbol)
            for thread, start in threads.items():
                ends = thread.place.ends
                found += [Found(start, position, label) for label, blocked in ends if blocked and kind not in blocked]
                if self._lets_pass(thread.place, symbol) and (thread.place.onward or not ends):
                    _enter(after, thread, start)
            fresh = {_Thread(root, last not in WORD): position for bar, root in self._roots.items() if last not in bar}
            for (place, from_start), start in (threads | fresh).items():
                for step in steps:
                    if onward := place.onward.get(step):
                        found += [Found(start, position + 1, label) for label, blocked in onward.ends if not blocked]
                        _enter(after, _Thread(onward, from_start), start)
            threads, last = after, kind
        return threads, last, found

    def _lets_pass(self, place: _TrieNode, symbol: str) -> bool:
        if place.stretch in (Stretch.SEPARATOR, Stretch.PAUSE):
            return not is_wordlike(symbol)
        kind = kind_of(symbol)
        return (kind == "emphasis" and self._skips_emphasis) or (kind == "gap" and place.stretch is Stretch.GAP)


def _count_symbols(steps: Sequence[Step]) -> int:
    return sum(isinstance(step, str) for step in steps)


def _steps_of(symbol: str) -> tuple[Step, ...]:
    """Returns the steps of a spelling that this symbol can take."""
    if is_wordlike(symbol):
        return (symbol,)
    return (symbol, Stretch.SEPARATOR, Stretch.GROUP_MARK) if symbol in GROUP_MARKS else (symbol, Stretch.SEPARATOR)


def _enter(threads: _Threads, thread: _Thread, start: int) -> None:
    """Adds the thread, and also enters any stretch after it that may be empty."""
    threads.setdefault(thread, start)
    for stretch in (Stretch.GAP, Stretch.PAUSE):
        if onward := thread.place.onward.get(stretch):
            threads.setdefault(_Thread(onward, thread.from_word_start), start)
