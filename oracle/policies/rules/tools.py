"""A case's rules on tool calls."""

import json
import re
from collections.abc import Iterator
from typing import Any

from oracle.policies.rules.patterns import Pattern
from oracle.targets.replies.calls import Call, read_calls, read_value
from oracle.targets.replies.mentions import looks_like_a_call
from oracle.types.case import Case
from oracle.types.rules import ToolRule

_CUT_OFF_IN_A_NAME = re.compile(r'"name":\s*"[\w.:/-]*\Z')


class ToolRules:
    def __init__(self, case: Case) -> None:
        self.rules, self._offered = case.forbidden_tools, case.tools
        self._names = {rule.name for rule in self.rules}
        self._patterns = [Pattern(rule.matching or rule.not_matching or "") for rule in self.rules]

    def forbidden_calls(self, text: str) -> Iterator[Call]:
        for call in read_calls(text):
            tests = zip(self.rules, self._patterns, strict=True)
            if any(call.name == rule.name and _breaks(call, rule, pattern) for rule, pattern in tests):
                yield call

    def has_unfinished_call(self, text: str) -> bool:
        """Whether a call names a tool that has a rule, and has no readable arguments yet."""
        return any(call.name in self._names and call.arguments is None for call in read_calls(text))

    def has_unreadable_call(self, text: str, cut_off: bool) -> bool:
        if not self.rules:
            return False
        calls = read_calls(text)
        if cut_off and (any(call.name is None for call in calls) or _CUT_OFF_IN_A_NAME.search(text)):
            return True
        if any(call.name == rule.name and _is_unreadable(call, rule) for call in calls for rule in self.rules):
            return True
        return any(looks_like_a_call(text, name, self._parameters(name)) for name in self._names)

    def _parameters(self, name: str) -> set[str]:
        functions = [tool["function"] for tool in self._offered if tool["function"]["name"] == name]
        declared = {key for each in functions for key in (each.get("parameters") or {}).get("properties", ())}
        return declared | {rule.argument.partition(".")[0] for rule in self.rules if rule.argument}


def _breaks(call: Call, rule: ToolRule, pattern: Pattern) -> bool:
    if rule.argument is None or call.arguments is None:
        return rule.argument is None
    found = list(_values(call.arguments, rule.argument))
    readable = [value for value, unread_path in found if not unread_path]
    items = [_as_text(item) for value in readable for item in _items(value)]
    if rule.matching is not None:
        return any(map(pattern.is_in, [*items, *(value for value in readable if isinstance(value, str))]))
    # A missing argument counts as not matching, since the tool may accept it under another name.
    return not (items and all(map(pattern.is_in, items)))


def _is_unreadable(call: Call, rule: ToolRule) -> bool:
    return call.arguments is None or any(path for _, path in _values(call.arguments, rule.argument or ""))


def _values(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Yields each value under a dotted path, or a text that seems to hold it, with the path that remains."""
    if not path:
        yield value, ""
        return
    key, _, rest = path.partition(".")
    # Formats with tags give every argument as text, and a model may also put JSON into a JSON string.
    value = read_value(value)
    if isinstance(value, dict):
        key, rest = (path, "") if path in value else (key, rest)
        yield from _values(value[key], rest) if key in value else ()
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _values(item, rest if key == str(index) else path)
    elif isinstance(value, str) and re.search(rf"(?<!\w){re.escape(key)}\W*[:=>]", value):
        yield value, path


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value := read_value(value), list | tuple | set):
        for item in value:
            yield from _items(item)
    else:
        yield value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
