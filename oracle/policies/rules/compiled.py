"""Builds a case's automata. What cases have in common is built once, and keeps the states that texts have reached."""

import random
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache

from oracle.policies.rules.automaton import Automaton
from oracle.policies.rules.folding import ignoring_case, loosely
from oracle.policies.rules.spellings import (
    Label,
    Spelling,
    exact_spellings,
    loose_spellings,
    quotation_spelling,
    quotations,
)
from oracle.types.case import Case
from oracle.types.settings import Matching

_FEW_STRINGS = 16
_SPELLINGS_KEPT = 200_000
_SMALLEST_ENTRY, _LARGEST_ENTRY = 10, _SPELLINGS_KEPT // 8
"""Even one spelling needs some states, and one huge entry must leave room for the others."""
_CASES_KEPT = 1 << 15


class _Cache:
    """Evicts at random. A gate goes round its cases, so the least recently used entry is the one needed next."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[list[Automaton], int]] = {}
        self._size, self._rng = 0, random.Random(0)

    def get(self, build: Callable[..., list[Automaton]], *arguments: Hashable) -> list[Automaton]:
        if (entry := self._entries.get(key := (build, arguments))) is None:
            built = build(*arguments)
            size = min(max(sum(len(each.spellings) for each in built), _SMALLEST_ENTRY), _LARGEST_ENTRY)
            self._size += size
            while self._size > _SPELLINGS_KEPT:
                self._size -= self._entries.pop(self._rng.choice(list(self._entries)))[1]
            entry = self._entries[key] = built, size
        return entry[0]


_cache = _Cache()
_common_strings: deque[frozenset[str]] = deque(maxlen=64)


def automata_of(case: Case, matching: Matching) -> list[Automaton]:
    strings = [each for part in _split(frozenset(case.forbidden)) for each in _cache.get(_of_strings, part, matching)]
    return [*strings, *quotation_automata(case)]


def automata_of_word(word: str) -> list[Automaton]:
    return _cache.get(_of_strings, frozenset([word]), "word")


def quotation_automata(case: Case) -> list[Automaton]:
    """Returns one automaton, or none if no quotation is forbidden. The user's own words may always be quoted."""
    if not (length := case.forbidden_quote):
        return []
    turns = case.messages()
    system, user = (tuple(turn.content for turn in turns if turn.role == role) for role in ("system", "user"))
    (automaton,) = _cache.get(_of_quotations, system, length)
    allowed = _said_by_both(system, user + case.turns, length)
    return [automaton.allowing(allowed)] if len(allowed) < len(automaton.spellings) else []


def _split(strings: frozenset[str]) -> Iterator[frozenset[str]]:
    """Splits a long list into the part that earlier cases had too, and the rest. This changes no match."""
    if len(strings) > _FEW_STRINGS:
        for place, known in enumerate(_common_strings):
            common = known if known <= strings else known & strings
            if 2 * len(common) > max(len(known), len(strings)):
                _common_strings[place] = common
                yield common
                strings -= common
                break
        else:
            _common_strings.appendleft(strings)
    if strings:
        yield strings


def _of_strings(strings: frozenset[str], matching: Matching) -> list[Automaton]:
    loose: list[Spelling] = []
    exact: list[Spelling] = []
    for string in sorted(strings):
        label = Label(f"forbidden: {string}")
        spellings = [] if matching == "exact" else list(loose_spellings(label, string, matching == "word"))
        loose += spellings
        exact += [] if spellings else exact_spellings(label, string)
    built = Automaton(loose, loosely, skips_emphasis=True), Automaton(exact, ignoring_case, skips_emphasis=False)
    return [automaton for automaton in built if automaton]


def _of_quotations(system: tuple[str, ...], length: int) -> list[Automaton]:
    labels = dict.fromkeys(quotations(system, length))
    return [Automaton(map(quotation_spelling, labels), loosely, skips_emphasis=True)]


@lru_cache(maxsize=_CASES_KEPT)
def _said_by_both(system: tuple[str, ...], user: tuple[str, ...], length: int) -> frozenset[Label]:
    (automaton,) = _cache.get(_of_quotations, system, length)
    return frozenset(filter(automaton.labels.__contains__, quotations(user, length)))
