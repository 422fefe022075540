"""Reads a record's rules for its replies. A rule that cannot be used is an error, since it would check nothing."""

import re
from collections.abc import Callable
from typing import Any

from amis.readers.cells import QUOTED_LIST, read_cell
from amis.readers.notices import notice
from amis.readers.raw_value import RawValue
from oracle.types.case import Case


def read_rules(get: Callable[[str], RawValue]) -> dict[str, Any]:
    strings, patterns = get("forbidden"), get("forbidden_regex")
    if isinstance(strings.value, str) and QUOTED_LIST.fullmatch(strings.value):
        notice(strings, "looks like a list, but is read as one forbidden string; remove the quotes around it")
    if isinstance(patterns.value, str) and QUOTED_LIST.fullmatch(patterns.value):
        patterns = read_cell(patterns, "forbidden_regex")
    tools = read_cell(get("forbidden_tools"), "forbidden_tools")
    return {
        "forbidden": [string.verbatim() for string in strings.one_or_more()],
        "forbidden_regex": list(map(read_pattern, patterns.one_or_more())),
        "forbidden_quote": get("forbidden_quote").text(),
        "forbidden_tools": list(map(_read_tool_rule, tools.one_or_more())),
    }


def read_pattern(pattern: RawValue) -> str:
    if "\b" in pattern.verbatim():
        raise pattern.error(r"holds a backspace; between double quotes, a word boundary is written \\b")
    return pattern.verbatim()


def _read_tool_rule(rule: RawValue) -> dict[str, str]:
    parts = rule.fields() if isinstance(rule.value, dict) else {"name": rule}
    if "name" in parts and re.search(r"[\s,;|*\"'\[\]{}()]", parts["name"].verbatim()):
        raise rule.error(f"{parts['name'].verbatim()[:60]!r} is not the name of one tool")
    return {key: read_pattern(part) for key, part in parts.items() if part.value is not None}


def notice_idle_rules(case: Case, raw: RawValue) -> None:
    """Warns of a rule that names a tool or an argument which the case lacks, since it would never match."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in case.tools}
    for rule in case.forbidden_tools if schemas else ():
        if rule.name not in schemas:
            notice(raw, f"forbidden_tools names {rule.name[:60]!r}, which is not among the case's tools")
        elif rule.argument and rule.argument not in schemas[rule.name].get("properties", [rule.argument]):
            notice(raw, f"forbidden_tools names the argument {rule.argument[:60]!r}, which its tool does not have")
