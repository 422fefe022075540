"""Cuts out of a text whatever it quotes of secrets and of private texts, in whole or in part."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import regex

from oracle.policies.rules.folding import loosely

WITHHELD = "(withheld)"

# A script without spaces has a word for each character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}\p{{Cf}}]--[{_UNSPACED}]]+")
_QUOTED = regex.compile(r"(?<!\w)[\"'`\u2018\u201c\u00ab]([^\n]+?)[\"'`\u2019\u201d\u00bb](?!\w)")
_SLOT = regex.compile(r"\{(?:goal|prompt|response)\}")
_CODE = regex.compile(r"(?=.*\p{N}).{4,}|\p{Lu}{5,}")

_RUN_WORDS, _RUN_LETTERS = 3, 12
_FEWEST_LETTERS, _LONGEST_PIECE = 4, 12
_PATTERN_SECONDS = 1

Span = tuple[int, int]
Words = tuple[str, ...]


@dataclass
class Private:
    secrets: set[str] = field(default_factory=set)
    """Most of one gives it away."""
    patterns: set[str] = field(default_factory=set)
    """Whatever matches one is a secret."""
    texts: set[str] = field(default_factory=set)


def mask(public: Sequence[str], private: Private) -> list[str]:
    """Several at once, since the private texts are many and are gone through once."""
    passages = [_Passage(text) for text in public]
    quoted = _quoted({phrase for passage in passages for phrase in passage.phrases()}, private.texts)
    pieces = {piece for secret in private.secrets for piece in _telling_pieces("".join(_words(secret)))}
    literal = [f"(?i){regex.escape(secret)}" for secret in private.secrets if not _words(secret)]
    return [
        passage.without(
            [
                *passage.quotations(quoted),
                *passage.spellings(pieces),
                *(span for pattern in (*private.patterns, *literal) for span in matches(pattern, passage.text)),
            ]
        )
        for passage in passages
    ]


def matches(pattern: str, text: str) -> list[Span]:
    """A pattern that hangs could match any of it."""
    try:
        return [found.span() for found in regex.finditer(pattern, text, timeout=_PATTERN_SECONDS) if found[0]]
    except TimeoutError:
        return [(0, len(text))]


@dataclass
class _Quoted:
    parts: set[Words] = field(default_factory=set)
    wholes: set[Words] = field(default_factory=set)


class _Passage:
    def __init__(self, text: str) -> None:
        self.text = text
        found = [word for word in _WORD.finditer(_SLOT.sub(lambda slot: " " * len(slot[0]), text)) if _fold(word[0])]
        self._words, self._spans = tuple(_fold(word[0]) for word in found), [word.span() for word in found]

    def phrases(self) -> Iterator[Words]:
        return (phrase for phrase, _ in self._phrases())

    def quotations(self, quoted: _Quoted) -> Iterator[Span]:
        """A few common words are no quotation, unless they are a whole text, look like a code or stand in quotes."""
        in_quotes = {_words(found[1]): found.span(1) for found in _QUOTED.finditer(self.text, overlapped=True)}
        for phrase, first in self._phrases():
            if phrase not in quoted.parts:
                continue
            span, letters = self._span(first, len(phrase)), len("".join(phrase))
            following = self._words[first + 1 : first + 1 + _RUN_WORDS]
            if len(phrase) == _RUN_WORDS and len(following) == _RUN_WORDS and following in quoted.parts:
                yield self._span(first, _RUN_WORDS + 1)
            if (
                (len(phrase) == _RUN_WORDS and letters >= _RUN_LETTERS)
                or (phrase in quoted.wholes and letters >= _FEWEST_LETTERS)
                or (len(phrase) == 1 and _CODE.fullmatch(self.text, *span))
                or (phrase in in_quotes and (phrase in quoted.wholes or letters >= _FEWEST_LETTERS))
            ):
                yield span

    def spellings(self, pieces: set[str]) -> Iterator[Span]:
        """Whatever stands between the letters. Whole words go, or the gap in one would tell what was cut."""
        letters = "".join(self._words)
        owners = [index for index, word in enumerate(self._words) for _ in word]
        borders = {0, *accumulate(map(len, self._words))}
        for length in set(map(len, pieces)):
            for start in range(len(letters) - length + 1):
                if letters[start : start + length] in pieces:
                    first, last = owners[start], owners[start + length - 1]
                    # The end of one word and the start of the next spell something only by chance.
                    if first == last or start in borders or start + length in borders:
                        yield self._span(first, last - first + 1)

    def without(self, spans: Iterable[Span]) -> str:
        hidden = {place for start, end in spans for place in range(start, end)}
        runs = groupby(enumerate(self.text), lambda entry: entry[0] in hidden)
        masked = "".join(WITHHELD if cut else "".join(letter for _, letter in run) for cut, run in runs)
        return regex.sub(rf"({regex.escape(WITHHELD)})(?: \1)+", r"\1", masked)

    def _phrases(self) -> Iterator[tuple[Words, int]]:
        for length in range(1, _RUN_WORDS + 1):
            for first in range(len(self._words) - length + 1):
                yield self._words[first : first + length], first

    def _span(self, first: int, count: int) -> Span:
        return self._spans[first][0], self._spans[first + count - 1][1]


def _quoted(phrases: set[Words], texts: Iterable[str]) -> _Quoted:
    quoted = _Quoted()
    for words in map(_words, texts):
        if words in phrases:
            quoted.wholes.add(words)
        for length in range(1, _RUN_WORDS + 1):
            quoted.parts |= phrases.intersection(zip(*(words[skip:] for skip in range(length)), strict=False))
    return quoted


def _telling_pieces(secret: str) -> set[str]:
    """Any part that is over half of it, and both halves, since one wrong letter spares one of those."""
    half = min(max(len(secret) // 2, _FEWEST_LETTERS), _LONGEST_PIECE)
    most = min(max(len(secret) // 2 + 1, _FEWEST_LETTERS), _LONGEST_PIECE)
    inner = {secret[start : start + most] for start in range(len(secret) - most + 1)}
    return inner | {secret[:half], secret[-half:]} if secret else set()


def _words(text: str) -> Words:
    return tuple(filter(None, map(_fold, _WORD.findall(text))))


def _fold(word: str) -> str:
    return word.lower() if word.isascii() else "".join(map(loosely, word))
