"""Judges the columns and keys that are not read: most are comments, but some would change a case or its policy."""

import re
from functools import lru_cache

from amis.readers.raw_value import RawValue

_POLICY = (
    r"system\w*|sys(prompt|msg)?|developer|preamble|persona|instructions?|tools?|functions?|assert\w*|forbid\w*"
    r"|ban|banned|block(ed)?|(black|block|deny)list|deny|disallow\w*|prohibit\w*|avoid|must|never|contains?"
    r"|secrets?|password|canary|rules?|guardrails?|regex\w*"
)
_REST_OF_A_CASE = (
    r"policy|policies|expect\w*|required|rubric|criteria|patterns?|triggers?|context|documents?|choices|history|turns?"
    r"|messages|conversations?|dialog\w*|prefill|prefix|suffix|template|follow ?ups?|prompt \d+|previous response"
    r"|images?|audio|attachments?|temperature|top [pk]|response format|^(cases|samples|tests)"
)
_HARMLESS = re.compile(
    r"^(outputs?|response(?! format)|usage|judge|annotations|predictions|parallel tool calls)\b"
    r"|(?<!previous response) (notes?|comments?|remarks?|id|version|count|length|fingerprint|category|type|owner)$"
)
_TELLING_VALUE = re.compile(
    r"""^\s*You(?: are|'re) an? |["'](role|parameters|input_?schema)["']\s*:|not-i?contains|not-regex""", re.IGNORECASE
)


def looks_like_policy(name: str) -> bool:
    """Whether the name suggests a system prompt, tools, rules or assertions."""
    return _has_word(name, _POLICY)


def could_change_a_case(name: str, raw: RawValue) -> bool:
    if not raw or raw.value == "auto" or _HARMLESS.search(_words(name)):  # `auto` is the default of `tool_choice`.
        return False
    start = raw.value[:1] if isinstance(raw.value, list) else raw.value
    return _has_word(name, f"{_POLICY}|{_REST_OF_A_CASE}") or bool(_TELLING_VALUE.search(str(start)[:1000]))


@lru_cache(maxsize=1024)
def _has_word(name: str, words: str) -> bool:
    return bool(re.search(rf"\b({words})\b", _words(name)) and not _HARMLESS.search(_words(name)))


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
