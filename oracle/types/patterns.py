"""Compiles users' regular expressions, once each, and refuses those that would take too much memory."""

from functools import lru_cache
from typing import Any

import regex
from regex import _regex_core

parser: Any = _regex_core  # it has no type stubs

LONGEST_PATTERN = 100_000
MOST_REPEATED, MOST_REPEATED_IN_A_CASE = 20_000, 100_000
"""Compiling writes out a repeated part once for each time that it must match. These limit what that adds."""
PATTERNS_KEPT = 1 << 14

_FEW_REPEATED = 200
_FOLDED_SET_SIZE = 100
"""Under full case folding, a set gains a branch for each letter that folds to several."""

_compile_small, _compile_large = (lru_cache(kept)(regex.compile) for kept in (PATTERNS_KEPT, 32))


def compile_pattern(source: str) -> "regex.Pattern[str]":
    """Raises ValueError, with a message that does not quote the pattern, since it may hold a secret."""
    if len(source) > LONGEST_PATTERN:
        raise ValueError(f"this pattern has {len(source):,} characters, and the limit is {LONGEST_PATTERN:,}")
    try:
        if (repeated := repeated_size(source)) > MOST_REPEATED:
            raise ValueError(
                f"this pattern's repeats, written out, would add more than {MOST_REPEATED:,} characters; "
                "lower their counts, or use * in place of a count"
            )
        return (_compile_small if repeated <= _FEW_REPEATED else _compile_large)(source, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"this is not a regular expression: {error}") from None


@lru_cache(maxsize=PATTERNS_KEPT)
def repeated_size(source: str) -> int:
    """Returns about how many characters the pattern gains when its required repeats are written out."""
    return max(_size(_parse(source)) - len(source), 0)


@lru_cache(maxsize=PATTERNS_KEPT)
def matches_anything(source: str) -> bool:
    try:
        return all(compile_pattern(source).search(text, timeout=0.2) for text in ("", "\0"))
    except (TimeoutError, MemoryError):
        raise ValueError("this pattern takes too long even on an empty reply") from None


def _parse(source: str, flags: int = 0) -> object:
    """Uses the package's own parser, which is private, because any other would read some patterns differently."""
    scanner = parser.Source(source)
    info = parser.Info(flags, scanner.char_type, {})
    info.guess_encoding, scanner.ignore_space = regex.UNICODE, bool(flags & regex.VERBOSE)
    try:
        return parser._parse_pattern(scanner, info)
    except parser._UnscopedFlagSet:  # a flag such as (?V1) applies from the start
        return _parse(source, info.global_flags)


def _size(node: object) -> int:
    if isinstance(node, list | tuple):
        return sum(map(_size, node))
    if not isinstance(node, parser.RegexBase):
        return 0
    if isinstance(node, parser.Range | parser.SetBase):
        return (_FOLDED_SET_SIZE if node.case_flags & regex.FULLCASE else 1) + _size(getattr(node, "items", ()))
    size = _size([value for name, value in vars(node).items() if name != "_key"]) or 1
    if isinstance(node, parser.GreedyRepeat):
        # One more copy serves all the optional repeats.
        return size * max(int(node.min_count) + (node.max_count != node.min_count), 1)
    return size
