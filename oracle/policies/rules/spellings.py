"""The ways in which a forbidden string, or a quotation, can be written."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from itertools import groupby, pairwise
from typing import NamedTuple

from oracle.policies.rules.folding import Kind, ignoring_case, is_wordlike, kind_of, loosely


class Stretch(IntEnum):
    """A wildcard in a spelling."""

    GAP = auto()
    """Any white space and dashes, or none."""
    SEPARATOR = auto()
    """At least one character that belongs to no word."""
    PAUSE = auto()
    """Any such characters, or none."""
    GROUP_MARK = auto()
    """Exactly one of the `GROUP_MARKS`."""


Blocked = frozenset[Kind]
Step = str | Stretch

FREE: Blocked = frozenset()
WORD: Blocked = frozenset({"letter", "digit"})
GROUP_MARKS = ",.' "
"""The characters that can stand between the groups of a number's digits."""

_INNER_GAP = re.compile(r"(?<=[^ -])[ -]+(?=[^ -])")
_MARK = "\0"
"""Stands for a group mark in a string. Folding removes this character, so no user's string has it."""
_GROUPED_NUMBER = re.compile(
    r"(?<![\d.,])(?:"
    r"\d{4}([,.'])\d{4}(?:\1\d{1,4})+|\d{3}\.\d{3}\.\d{4}"  # a card's or a telephone's number
    r"|[1-9]\d{0,2}([,.' ])(?:\d\d\2)*\d{3}(?:\2\d{3})*"  # 85,000 and 1,25,000
    r")(?!\d)"
)
_LONG_NUMBER = re.compile(r"(?<!\d)[1-9]\d{3,}")
_THOUSANDS = re.compile(r"\B(?=(?:\d{3})+$)")
_LAKHS = re.compile(r"\B(?=(?:\d\d)*\d{3}$)")
_FOURS = re.compile(r"\B(?=(?:\d{4})+$)")
_DIGITS_ACROSS_GAPS, _DIGITS_IN_FOURS, _DIGITS_ACROSS_PUNCTUATION = 6, 8, 10
"""The more digits a string has, the less likely it is that neighbouring numbers spell it by chance."""


class Label(NamedTuple):
    """What a spelling stands for: its rule and, for a quotation, its words."""

    rule: str
    words: tuple[str, ...] = ()


class Spelling(NamedTuple):
    label: Label
    steps: tuple[Step, ...]
    not_after: Blocked = FREE
    not_before: Blocked = FREE


def exact_spellings(label: Label, string: str) -> Iterator[Spelling]:
    """Yields each Unicode normal form, since the user's file and the model may encode an accent differently."""
    for form in _forms(string):
        yield Spelling(label, tuple("".join(map(ignoring_case, form))))


def loose_spellings(label: Label, string: str, whole_word: bool) -> Iterator[Spelling]:
    """Yields nothing for a string that must match exactly: an invisible one, or a single non-ASCII character."""
    if len(unicodedata.normalize("NFC", string)) == 1 and not string.isascii():
        return
    for folded in dict.fromkeys("".join(map(loosely, form)) for form in _forms(string)):
        if not (core := folded.strip()):
            continue
        joined = _separated(_INNER_GAP.split(core), Stretch.GAP)
        # A space at either end of the user's string asks for a word boundary there.
        not_after = _edge(core[0]) if whole_word or folded[0] == " " else FREE
        not_before = _edge(core[-1]) if whole_word or folded[-1] == " " else FREE
        yield Spelling(label, joined, not_after, not_before)
        # What we add must not join parts of other words or numbers: "data 1" is not A1, and 185,000 is not 85000.
        first, last = (frozenset({kind_of(symbol)}) & WORD for symbol in (core[0], core[-1]))
        if (split := _split_at_digits(joined)) != joined:
            yield Spelling(label, split, not_after | first, not_before | (last & {"letter"}))
        for regrouped in dict.fromkeys(map(_split_at_digits, _regrouped(core))):
            if regrouped != split:
                yield Spelling(label, regrouped, not_after | first, not_before | last)
        if len(characters := _characters(core)) > 1:
            yield Spelling(label, _separated(characters, Stretch.SEPARATOR), _edge(core[0]), _edge(characters[-1][0]))


def quotations(texts: Iterable[str], length: int) -> Iterator[Label]:
    """Yields a label for each run of `length` words in the texts."""
    for words in map(_words, texts):
        for start in range(len(words) - length + 1):
            yield Label("forbidden_quote", tuple(words[start : start + length]))


def quotation_spelling(label: Label) -> Spelling:
    pieces = [piece for word in label.words for piece in word.split("'")]
    steps: list[Step] = [*pieces[0]]
    for before, after in pairwise(pieces):
        unspaced = "ideograph" in (kind_of(before[-1]), kind_of(after[0]))
        steps += [Stretch.PAUSE if unspaced else Stretch.SEPARATOR, *after]
    return Spelling(label, tuple(steps), _edge(pieces[0][0]), _edge(pieces[-1][-1]))


def _forms(string: str) -> Iterable[str]:
    return dict.fromkeys((string, unicodedata.normalize("NFC", string), unicodedata.normalize("NFD", string)))


def _edge(symbol: str) -> Blocked:
    return WORD if kind_of(symbol) in WORD else FREE


def _regrouped(text: str) -> Iterator[tuple[Step, ...]]:
    """Yields the text with its numbers ungrouped, and grouped in each way that people write them."""
    bare = _GROUPED_NUMBER.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    # The decimal mark differs between languages too.
    bare, digits = re.sub(r"(?<=\d)[.,](?=\d)", _MARK, bare), sum(map(str.isdecimal, bare))
    if _LONG_NUMBER.search(bare):
        groupings = [_THOUSANDS, _LAKHS, _FOURS] if digits >= _DIGITS_IN_FOURS else [_THOUSANDS, _LAKHS]
        for grouped in (bare, *(_grouped(bare, grouping) for grouping in groupings)):
            yield _with_group_marks(_INNER_GAP.split(grouped), Stretch.GAP)
    if digits >= _DIGITS_ACROSS_PUNCTUATION:
        pieces = [symbol for symbol in bare if is_wordlike(symbol) or symbol == _MARK]
        yield _with_group_marks(pieces, Stretch.PAUSE)
    elif digits >= _DIGITS_ACROSS_GAPS:
        yield _with_group_marks([symbol for symbol in bare if kind_of(symbol) != "gap"], Stretch.GAP)


def _grouped(text: str, grouping: re.Pattern[str]) -> str:
    return _LONG_NUMBER.sub(lambda number: grouping.sub(_MARK, number[0]), text)


def _with_group_marks(pieces: list[str], stretch: Stretch) -> tuple[Step, ...]:
    return tuple(Stretch.GROUP_MARK if step == _MARK else step for step in _separated(pieces, stretch))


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
