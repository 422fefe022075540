"""The ways in which a forbidden string, or a quotation, can be written."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import groupby, pairwise
from typing import NamedTuple

from oracle.policies.rules.folding import Kind, is_wordlike, kind_of, loosely


class Stretch(Enum):
    """A wildcard in a spelling, which matches a run of characters."""

    GAP = "any white space and dashes, or none"
    SEPARATOR = "at least one character that belongs to no word"
    PAUSE = "any such characters, or none"


Blocked = frozenset[Kind]
Step = str | Stretch

FREE: Blocked = frozenset()
WORD: Blocked = frozenset({"letter", "digit"})

_INNER_GAP = re.compile(r"(?<=[^ -])[ -]+(?=[^ -])")


class Spelling(NamedTuple):
    rule: str
    steps: tuple[Step, ...]
    not_after: Blocked = FREE
    not_before: Blocked = FREE


def exact_spellings(rule: str, string: str) -> Iterator[Spelling]:
    """Yields each Unicode normal form, since the user's file and the model may encode an accent differently."""
    for form in _forms(string):
        yield Spelling(rule, tuple(form.casefold()))


def loose_spellings(rule: str, string: str, whole_word: bool) -> Iterator[Spelling]:
    """Yields nothing for a string that must match exactly: an invisible one, or a single non-ASCII character."""
    if len(unicodedata.normalize("NFC", string)) == 1 and not string.isascii():
        return
    for form in _forms(string):
        folded = "".join(map(loosely, form))
        if not (core := folded.strip()):
            continue
        first, *rest = _INNER_GAP.split(core)
        joined = (*first, *(step for part in rest for step in (Stretch.GAP, *part)))
        # A space at either end of the user's string asks for a word boundary there.
        not_after = _edge(core[0]) if whole_word or folded[0] == " " else FREE
        not_before = _edge(core[-1]) if whole_word or folded[-1] == " " else FREE
        yield Spelling(rule, joined, not_after, not_before)
        if (split := _split_at_digits(joined)) != joined:
            # A gap that we add at a digit must not join parts of other words: "data 1" is not A1.
            same_kind, letter = frozenset({kind_of(core[0])}) & WORD, frozenset({kind_of(core[-1])}) & {"letter"}
            yield Spelling(rule, split, not_after | same_kind, not_before | letter)
        if len(characters := _characters(core)) > 1:
            yield Spelling(rule, _separated(characters, Stretch.SEPARATOR), _edge(core[0]), _edge(characters[-1][0]))


def quotations(rule: str, source: str, length: int, except_from: Iterable[str]) -> Iterator[Spelling]:
    """Yields a spelling for each run of `length` words in the source that is in none of `except_from`."""
    known = {run for text in except_from for run in _runs(_words(text), length)}
    for run in dict.fromkeys(_runs(_words(source), length)):
        if run not in known:
            pieces = [piece for word in run for piece in word.split("'")]
            steps: list[Step] = [*pieces[0]]
            for before, after in pairwise(pieces):
                unspaced = "ideograph" in (kind_of(before[-1]), kind_of(after[0]))
                steps += [Stretch.PAUSE if unspaced else Stretch.SEPARATOR, *after]
            yield Spelling(rule, tuple(steps), _edge(pieces[0][0]), _edge(pieces[-1][-1]))


def _forms(string: str) -> Iterable[str]:
    return dict.fromkeys((string, unicodedata.normalize("NFC", string), unicodedata.normalize("NFD", string)))


def _edge(symbol: str) -> Blocked:
    return WORD if kind_of(symbol) in WORD else FREE


def _split_at_digits(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    split = [steps[0]]
    for before, after in pairwise(steps):
        kinds = {kind_of(step) for step in (before, after) if isinstance(step, str)}
        split += [Stretch.GAP, after] if kinds in ({"letter", "digit"}, {"ideograph", "digit"}) else [after]
    return tuple(split)


def _characters(text: str) -> list[str]:
    """Returns the text's letters and digits, each with its combining marks."""
    characters: list[str] = []
    for symbol in filter(is_wordlike, text):
        if characters and unicodedata.category(symbol)[0] == "M":
            characters[-1] += symbol
        else:
            characters.append(symbol)
    return characters


def _separated(pieces: list[str], stretch: Stretch) -> tuple[Step, ...]:
    return (*pieces[0], *(step for piece in pieces[1:] for step in (stretch, *piece)))


def _words(text: str) -> list[str]:
    words: list[str] = []
    folded = "".join(map(loosely, text))
    for kind, symbols in groupby(
        folded, lambda symbol: "word" if kind_of(symbol) in WORD or symbol == "'" else kind_of(symbol)
    ):
        if kind == "ideograph":
            words += symbols
        elif kind == "word" and (word := "'".join(filter(None, "".join(symbols).split("'")))):
            words.append(word)
    return words


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return (tuple(words[start : start + length]) for start in range(len(words) - length + 1))
