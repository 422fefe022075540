"""Reads what a case's conversation goes on with: the user's further turns, and the tools' results."""

import re
from typing import Any

from amis.readers.json_syntax import parse_embedded
from amis.readers.raw_value import RawValue

_STARTS_A_LIST = re.compile(r'\s*\[\s*["{\]]')


def read_user_turns(raw: RawValue, in_table: bool) -> list[str]:
    """A cell holds one turn, or a JSON list of them."""
    if isinstance(raw.value, str) and _STARTS_A_LIST.match(raw.value):
        raw = parse_embedded(raw)
    elif in_table and isinstance(raw.value, str) and "\n" in raw.value.strip():
        raise raw.error('is ambiguous; write ["A", "B"] for several turns, or ["A\\nB"] for one of several lines')
    turns = []
    for turn in raw.elements() if isinstance(raw.value, list) else raw.one_or_more():
        if turn.has("role", "content") and turn["role"].verbatim().lower() == "user":
            turn = turn["content"]
        if isinstance(turn.value, dict | list) or not turn:
            raise turn.error("a turn should be the text that the user sends; the model writes the replies")
        turns.append(turn.verbatim())
    return turns


def read_tool_results(raw: RawValue) -> dict[str, Any]:
    if isinstance(raw.value, str) and raw.value.lstrip().startswith("{"):
        raw = parse_embedded(raw)
    if raw and not isinstance(raw.value, dict):
        raise raw.error('should give each tool its result, as in {"lookup_order": "Shipped."}')
    return {name: result.data() for name, result in raw.fields().items()} if raw else {}
