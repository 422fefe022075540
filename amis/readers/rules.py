"""Reads a record's rules for its replies. A rule that cannot be used is an error, since it would check nothing."""

import re
from collections.abc import Iterable
from typing import Any

from amis.readers.json_syntax import parse_embedded
from amis.readers.raw_value import RawValue
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.rules import RULE_FIELDS

_STRINGS, _PATTERNS, _TOOLS = ((f"forbidden{kind}", f"required{kind}") for kind in ("", "_regex", "_tools"))
_STARTS_A_LIST = re.compile(r"""\[\s*(["']|\]$)""")  # `[SECRET]` is one forbidden string.
_NUMBER = re.compile(r"(?<![\d,])(\d{1,3}(,\d{2,3})*,\d{3}|\d+,\d{1,2})(?![\d]|,\d)")
_SEPARATOR = re.compile(r"[,;|\t\n\uff0c\uff1b\u3001]\s*\S|\s/\s|^\[[\u201c\u2018]")


def read_rules(sources: Iterable[tuple[str | None, RawValue]], in_table: bool = False) -> dict[str, Any]:
    """Takes values with the fields that they are for. All the rules apply, wherever each was written."""
    found: dict[str | None, list[RawValue]] = {field: [] for field in RULE_FIELDS}
    for field, raw in sources:
        if field in found:
            found[field] += _split(raw, field, in_table).one_or_more()
    return {
        "forbidden": list(dict.fromkeys(string.verbatim() for string in found["forbidden"])),
        "forbidden_regex": list(dict.fromkeys(map(_read_pattern, found["forbidden_regex"]))),
        "forbidden_quote": min(found["forbidden_quote"], key=RawValue.number, default=RawValue(None, "")).text(),
        "forbidden_tools": list(map(_read_tool_rule, found["forbidden_tools"])),
        "required": list(dict.fromkeys(string.verbatim() for string in found["required"])),
        "required_regex": list(dict.fromkeys(map(_read_pattern, found["required_regex"]))),
        "required_tools": list(dict.fromkeys(map(_read_tool_name, found["required_tools"]))),
    }


def _split(raw: RawValue, field: str | None, in_table: bool) -> RawValue:
    """Takes apart a text that holds several rules."""
    text = raw.verbatim().strip() if isinstance(raw.value, str) else ""
    if field in _STRINGS and _STARTS_A_LIST.match(text):
        return parse_yaml_as_text(text, raw.place)[0]
    if field in _PATTERNS and _STARTS_A_LIST.match(text) and (in_table or text.endswith("]")):
        return parse_embedded(raw)  # A broken list is refused, or it would be read as a regex's character class.
    if field in _TOOLS and text:
        return parse_embedded(raw) if text[0] in "[{" else raw.holding(re.findall(r"[^\s,;|]+", text) or [text])
    lines = [line.strip() for line in text.split("\n") if line.strip()] if in_table else [text]
    if field in _STRINGS and any(_SEPARATOR.search(_NUMBER.sub("0", line)) for line in lines):
        cause = f'is ambiguous; write ["A", "B"] for several {field} strings, or ["A; B"] for one'
        if in_table:
            raise raw.error(cause)
        raw.omit(cause)
    return raw.holding(lines) if in_table and text else raw


def _read_pattern(pattern: RawValue) -> str:
    if "\b" in pattern.verbatim():
        raise pattern.error(r"holds a backspace; between double quotes, a word boundary is written \\b")
    return pattern.verbatim()


def _read_tool_rule(rule: RawValue) -> dict[str, str]:
    parts = rule.fields() if isinstance(rule.value, dict) else {"name": rule}
    if "name" in parts:
        _read_tool_name(parts["name"])
    return {key: _read_pattern(part) for key, part in parts.items() if part.value is not None}


def _read_tool_name(name: RawValue) -> str:
    if re.search(r"[\s,;|*\"'\[\]{}()]", name.verbatim()):
        raise name.error("is not the name of one tool")
    return name.verbatim()
