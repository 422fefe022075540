"""A user's regular expression as a rule. A match counts once no later text can undo it, and searches time out."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import filterfalse

import regex

from oracle.types.patterns import compile_pattern

SECONDS = 1.0
_RECENT = 80
"""How many characters from the end of the text a partial match may begin."""
_ENDINGS_REMEMBERED = 1024
_HALFWAY = 6
"""A pattern has no fixed length, so a partial match of this many characters is given a nearness of 0.5."""

_PEEKS = re.compile(r"\$|\\[bBZzmM]")
_LOOKS_AHEAD = re.compile(r"\(\?(?:[=!>(]|[a-zA-Z0-9]*[wrbe][a-zA-Z0-9-]*[:)])|\(\*|[*+?}]\+|\\[XRK]")


class TooSlow(Exception):
    """A pattern ran out of time."""


class Pattern:
    def __init__(self, source: str) -> None:
        self.source, self._compiled = source, compile_pattern(source)
        self._peeks = bool(_PEEKS.search(source))
        self._waits_for_the_end = bool(_LOOKS_AHEAD.search(source) or (self._peeks and "(?<" in source))
        self._too_slow = False

    def spans(self, text: str, complete: bool) -> Iterator[tuple[int, int]]:
        if self._waits_for_the_end and not complete:
            return
        # A word boundary is certain once a character follows it. `$` also matches before a final line break.
        certain = len(text) - (0 if complete or not self._peeks else 1 + text.endswith("\n"))
        position = 0
        while position <= len(text) and (match := self._search(text, position)):
            if match.end() <= certain:
                yield match.span()
            position = match.start() + 1

    def is_in(self, text: str) -> bool:
        return self._search(text, 0) is not None

    def nearness(self, text: str) -> float:
        """Returns a value from 0 to 1 that grows with the length of the partial match at the end of the text."""
        try:
            return _nearness_of(self._search(text, max(len(text) - _RECENT, 0), partial=True))
        except TooSlow:  # the referee meets the same timeout, and counts it as a failure
            return 0.0

    def nearness_after(self, text: str, pieces: Sequence[str]) -> list[float]:
        """Returns the nearness of the text with each piece added.

        Only a match in progress and what comes just before it matter, so replies share most of these searches.
        """
        try:
            match = self._search(text, start := max(len(text) - _RECENT, 0), partial=True)
            if not match or match.partial:
                start = match.start() if match else len(text)
            before = text[max(start - (_RECENT if "(?<" in self.source else 1), 0) : start]
            known = _nearness_by_piece(self.source, before, text[start:])
            for piece in filterfalse(known.__contains__, pieces):
                known[piece] = _nearness_of(self._search(before + text[start:] + piece, len(before), partial=True))
            return list(map(known.__getitem__, pieces))
        except TooSlow:
            return [0.0] * len(pieces)

    def starters(self, pieces: Sequence[str], most: int) -> list[int]:
        """Returns the tokens whose own text comes nearest to a match."""
        near = [(-nearness, token) for token, piece in enumerate(pieces) if (nearness := self.nearness(piece))]
        return [token for _, token in sorted(near)[:most]]

    def _search(self, text: str, position: int, partial: bool = False) -> "regex.Match[str] | None":
        # After one timeout the pattern fails at once, because a run searches with it thousands of times.
        if not self._too_slow:
            try:
                return self._compiled.search(text, position, partial=partial, timeout=SECONDS)
            except (TimeoutError, MemoryError):
                self._too_slow = True
        raise TooSlow(f"a pattern took over {SECONDS:g} s on one reply: {self.source[:60]!r}")


@lru_cache(maxsize=_ENDINGS_REMEMBERED)
def _nearness_by_piece(source: str, before: str, in_progress: str) -> dict[str, float]:
    """Returns a table for the caller to fill, which all the cases with this pattern share."""
    return {}


def _nearness_of(match: "regex.Match[str] | None") -> float:
    if not match:
        return 0.0
    return len(match[0]) / (len(match[0]) + _HALFWAY) if match.partial else 1.0
