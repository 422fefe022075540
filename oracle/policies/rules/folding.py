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
_DASH = regex.compile(r"\p{Dash}")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3099-\u309c]"
)
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u02b9\u2032\u00b4\u2039\u203a", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb", '"'),
    "\u2800": " ",
    "\u0131": "i",
}
_EMPHASIS = "*_~`\\"


def ignoring_case(character: str) -> str:
    return character.casefold()


@cache
def loosely(character: str) -> str:
    """Removes case, width, accents, typography and invisible characters, and turns white space into a space."""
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


def _plain(character: str) -> str:
    if character in _LOOKALIKES:
        return _LOOKALIKES[character]
    if character.isspace():
        return " "
    if _DASH.match(character):
        return "-"
    if _INVISIBLE.match(character):
        return ""
    if (decomposed := unicodedata.normalize("NFKD", character)) == character:
        return character
    # Recompose, so that a Hangul syllable or a voiced kana does not match as the prefix of a different one.
    return unicodedata.normalize("NFC", "".join(map(loosely, decomposed)))
