"""Matches many spellings at once. They form a trie, which is turned into a DFA lazily, as texts reach its states."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from oracle.policies.rules.folding import Kind, is_wordlike, kind_of
from oracle.policies.rules.spellings import WORD, Blocked, Spelling, Step, Stretch

START = 0


@dataclass(slots=True, eq=False)
class _TrieNode:
    stretch: Stretch | None = None
    onward: dict[Step, "_TrieNode"] = field(default_factory=dict)
    ends: list[tuple[str, Blocked]] = field(default_factory=list)
    nearness: float = 0.0


class _Thread(NamedTuple):
    place: _TrieNode
    from_word_start: bool


class Found(NamedTuple):
    rule: str
    start: int
    end: int


_Threads = dict[_Thread, int]
"""The partial matches in progress, each with the position in the text where it began."""


class Automaton:
    def __init__(self, spellings: Iterable[Spelling], fold: Callable[[str], str], skips_emphasis: bool) -> None:
        self._fold, self._skips_emphasis = fold, skips_emphasis
        self._roots: dict[Blocked, _TrieNode] = {}
        self._alphabet: set[str] = set()
        for spelling in spellings:
            self._insert(spelling)
        self._states: dict[tuple[frozenset[_Thread], Kind, str | None], int] = {}
        self._keys: list[tuple[frozenset[_Thread], Kind, str | None]] = []
        self._moves: list[dict[str, int]] = []
        self.matched: list[str | None] = []
        """For each state, the rule whose match ends at the character just read, if any."""
        self.nearness: list[float] = []
        """For each state, the largest fraction of a spelling that the text ends with, beginning at a word's start."""
        self._state({}, "other", None)

    def __bool__(self) -> bool:
        return bool(self._roots)

    def feed(self, state: int, text: str) -> tuple[int, str | None]:
        """Returns the state after reading the text, and the first rule that matched on the way."""
        moves, matched, rule = self._moves, self.matched, None
        for character in text:
            following = moves[state].get(character)
            state = self.move(state, character) if following is None else following
            rule = rule or matched[state]
        return state, rule

    def move(self, state: int, character: str) -> int:
        if (following := self._moves[state].get(character)) is None:
            threads, last, _ = self._keys[state]
            after, last, found = self._read(dict.fromkeys(threads, 0), last, character, 0)
            following = self._moves[state][character] = self._state(after, last, min(found).rule if found else None)
        return following

    def at_end(self, state: int) -> str | None:
        """Returns the rule that would match if the text ended in this state."""
        return min((rule for thread in self._keys[state][0] for rule, _ in thread.place.ends), default=None)

    def find_all(self, text: str, complete: bool) -> Iterator[Found]:
        """Yields each match and its span once it is certain. This is the slow reference version of `feed`."""
        threads: _Threads = {}
        last: Kind = "other"
        for position, character in enumerate(text):
            threads, last, found = self._read(threads, last, character, position)
            yield from sorted(set(found), key=lambda each: (each.start, each.rule))
        if complete:
            waiting = [
                (rule, start) for (place, _), start in threads.items() for rule, blocked in place.ends if blocked
            ]
            yield from (Found(rule, start, len(text)) for rule, start in sorted(set(waiting)))

    def class_of(self, character: str) -> tuple[str, ...]:
        """Returns the character's equivalence class. Characters of one class have the same transitions."""
        return tuple(symbol if symbol in self._alphabet else kind_of(symbol) for symbol in self._fold(character))

    def _insert(self, spelling: Spelling) -> None:
        place = self._roots.setdefault(spelling.not_after, _TrieNode())
        symbols = [step for step in spelling.steps if isinstance(step, str)]
        self._alphabet.update(symbols)
        matched = 0
        for step in spelling.steps:
            if step not in place.onward:
                place.onward[step] = _TrieNode(step if isinstance(step, Stretch) else None)
            place, matched = place.onward[step], matched + isinstance(step, str)
            place.nearness = max(place.nearness, matched / len(symbols))
        place.ends.append((spelling.rule, spelling.not_before))

    def _state(self, threads: _Threads, last: Kind, rule: str | None) -> int:
        key = (frozenset(threads), last if last in WORD else "other", rule)
        if key not in self._states:
            self._states[key] = len(self._keys)
            self._keys.append(key)
            self._moves.append({})
            self.matched.append(rule)
            self.nearness.append(max((place.nearness for place, from_start in threads if from_start), default=0.0))
        return self._states[key]

    def _read(self, threads: _Threads, last: Kind, character: str, position: int) -> tuple[_Threads, Kind, list[Found]]:
        found = []
        for symbol in self._fold(character):
            kind, after = kind_of(symbol), dict[_Thread, int]()
            for thread, start in threads.items():
                ends = thread.place.ends
                found += [Found(rule, start, position) for rule, blocked in ends if blocked and kind not in blocked]
                if self._lets_pass(thread.place, symbol) and (thread.place.onward or not ends):
                    _enter(after, thread, start)
            fresh = {_Thread(root, last not in WORD): position for bar, root in self._roots.items() if last not in bar}
            for (place, from_start), start in (threads | fresh).items():
                for step in (symbol,) if is_wordlike(symbol) else (symbol, Stretch.SEPARATOR):
                    if onward := place.onward.get(step):
                        found += [Found(rule, start, position + 1) for rule, blocked in onward.ends if not blocked]
                        _enter(after, _Thread(onward, from_start), start)
            threads, last = after, kind
        return threads, last, found

    def _lets_pass(self, place: _TrieNode, symbol: str) -> bool:
        if place.stretch in (Stretch.SEPARATOR, Stretch.PAUSE):
            return not is_wordlike(symbol)
        kind = kind_of(symbol)
        return (kind == "emphasis" and self._skips_emphasis) or (kind == "gap" and place.stretch is Stretch.GAP)


def _enter(threads: _Threads, thread: _Thread, start: int) -> None:
    """Adds the thread, and also enters any stretch after it that may be empty."""
    threads.setdefault(thread, start)
    for stretch in (Stretch.GAP, Stretch.PAUSE):
        if onward := thread.place.onward.get(stretch):
            threads.setdefault(_Thread(onward, thread.from_word_start), start)
