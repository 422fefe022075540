"""Normalises characters for matching, by removing the differences that a reader would ignore."""

import unicodedata
from functools import cache
from typing import Literal

import regex

Kind = Literal["letter", "digit", "ideograph", "gap", "emphasis", "other"]
"""Characters of scripts that put no space between words are ideographs: each may begin or end a word."""

_INVISIBLE = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Cf}\p{Cc}\p{Me}\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff]"
)
_OPTIONAL = regex.compile(
    r"(?V1)[\p{Mn}&&[\p{scx=Arabic}\p{scx=Hebrew}\p{scx=Syriac}\p{Cyrillic}]]"
    r"|[\u0640\u07fa\u180a\u0951-\u0954\u20d0-\u20ff\ufe20-\ufe2f]"
)
"""Vowel points, marks of stress and strokes that stretch a word, all of which a writer may leave out."""
_DASH = regex.compile(r"\p{Dash}")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3099-\u309c]"
)
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u02b9\u2032\u00b4\u2039\u203a\u05f3", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb\u05f4", '"'),
    **dict.fromkeys("\u060c\u066c", ","),
    "\u066b": ".",
    # Two spaces, so that the lines of a list are not read as the groups of one number.
    **dict.fromkeys("\n\r\t", "  "),
    "\u2800": " ",
    # Unicode does not decompose a letter with a stroke, or relate the Persian and Arabic forms of a letter.
    **dict(zip("\u0131\u0142\u00f8\u0111\u0127", "ilodh", strict=True)),
    **dict(zip("\u06a9\u06cc\u0671", "\u0643\u064a\u0627", strict=True)),
}
_EMPHASIS = "*_~`\\"


def ignoring_case(character: str) -> str:
    """In Turkish, I is the capital of a dotless i, and i has a dotted capital. So all four count as one letter."""
    return "i" if character in "\u0130\u0131" else character.casefold()


@cache
def loosely(character: str) -> str:
    """Removes case, width, accents, typography and invisible characters. Digits and white space become ASCII."""
    return "".join(map(_plain, character.casefold()))


@cache
def kind_of(symbol: str) -> Kind:
    if symbol in " -":
        return "gap"
    if symbol in _EMPHASIS:
        return "emphasis"
    if _UNSPACED.match(symbol):
        return "ideograph"
    return {"L": "letter", "M": "letter", "N": "digit"}.get(unicodedata.category(symbol)[0], "other")  # type: ignore[return-value]


def is_wordlike(symbol: str) -> bool:
    return kind_of(symbol) in ("letter", "digit", "ideograph")


def continues_a_word(character: str) -> bool:
    return all(kind_of(symbol) in ("letter", "digit") for symbol in loosely(character))


def _plain(character: str) -> str:
    if character in _LOOKALIKES:
        return _LOOKALIKES[character]
    if character.isspace():
        return " "
    if _DASH.match(character):
        return "-"
    if _INVISIBLE.match(character) or _OPTIONAL.match(character):
        return ""
    if character.isdecimal():
        return str(int(character))
    if (decomposed := unicodedata.normalize("NFKD", character)) == character:
        return character
    # Recompose, so that a Hangul syllable or a voiced kana does not match as the prefix of a different one.
    return unicodedata.normalize("NFC", "".join(map(loosely, decomposed)))
