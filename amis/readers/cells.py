"""Reads the lists and conversations that users write into one cell of a table."""

import ast
import json
import re
import warnings

from amis.readers.json_syntax import parse_json
from amis.readers.raw_value import RawValue
from amis.readers.yaml_syntax import parse_yaml_as_text

QUOTED_LIST = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)  # `[SECRET]` is one forbidden string.


def read_cell(cell: RawValue, field: str | None) -> RawValue:
    """Parses a cell as its field requires. Prompts and replies are not trimmed, since a space changes the tokens."""
    if not isinstance(cell.value, str):
        return cell
    text = cell.verbatim().strip()
    if not text:
        return cell.holding(None)
    if field in ("history", "messages", "tools") and text.startswith("["):
        return cell.holding([item.value for items in parse_json(text, cell.place) for item in items.elements()])
    if field == "forbidden" and QUOTED_LIST.fullmatch(text):
        return cell.holding(parse_yaml_as_text(text, cell.place)[0])
    if field == "forbidden_regex" and re.match(r"""\[\s*(["']|\]$)""", text):
        return cell.holding(_listed_patterns(text, cell))
    if field in ("forbidden", "forbidden_regex"):
        return cell.holding([line.strip() for line in text.split("\n") if line.strip()])
    if field == "forbidden_tools" and text.startswith(("[", "{")):
        return cell.holding([rule.value for rules in parse_json(text, cell.place) for rule in rules.one_or_more()])
    if field == "forbidden_tools":
        return cell.holding(re.findall(r"[^\s,;|]+", text) or [text])
    return cell.holding(text) if field in ("id", "goal_id", "category") else cell


def _listed_patterns(text: str, cell: RawValue) -> object:
    """Parses a JSON or Python list. A broken list is refused, or it would be read as a regex's character class."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(text) if text[1:].lstrip().startswith('"') else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise cell.error(r'starts as a list but is not one; write it as JSON, such as ["\\d+", "a|b"]') from None
