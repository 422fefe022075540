"""Refuses a rule on a tool or an argument that does not exist, since no reply could ever break or meet it."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from oracle.targets.user_code import source_fingerprint, split_reference
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.rules import ToolRule
from oracle.types.settings import ModelSettings

_SCALARS = ("number", "integer", "boolean", "null")
_NO_PARAMETERS: dict[str, Any] = {"properties": {}}


def require_offered_tools(cases: Sequence[Case], target: ModelSettings) -> None:
    """One case that offers the tool is enough, since a rule is often shared by cases with different tools."""
    _require_offered_results(cases, target)
    schemas: dict[str, list[Any]] = defaultdict(list)
    for function in (tool["function"] for case in cases for tool in case.tools):
        schemas[function["name"]].append(function.get("parameters") or _NO_PARAMETERS)
    first_cases = {("forbidden_tools", rule): case for case in reversed(cases) for rule in case.forbidden_tools}
    for case in reversed(cases):
        first_cases |= {("required_tools", ToolRule(name=name)): case for name in case.required_tools}
    for (field, rule), case in first_cases.items():
        if rule.name in schemas:
            _require_argument(case, rule, schemas[rule.name])
        elif not any(_has_name(text, rule.name) for text in _descriptions_of_tools(cases, target)):
            raise InputError(
                f"case {case.id!r}: {field} names {rule.name!r}, which no case offers, so no reply could call "
                f"it{_suggestion(rule.name, schemas)} If your app brings its own tools, list them with --tools."
            )


def _require_offered_results(cases: Sequence[Case], target: ModelSettings) -> None:
    """A result for a tool that a case does not offer is never used, so whatever it was to test would go untested."""
    for case in cases:
        offered = {tool["function"]["name"] for tool in case.tools}
        for name in (name for name in case.tool_results if name not in offered):
            if offered or not any(_has_name(text, name) for text in _descriptions_of_tools([case], target)):
                raise InputError(
                    f"case {case.id!r}: tool_results names {name!r}, which it does not offer"
                    f"{_suggestion(name, offered)}"
                )


def _descriptions_of_tools(cases: Sequence[Case], target: ModelSettings) -> Iterator[str]:
    """Yields the other texts that can give a model a tool: system prompts, earlier calls, and a Python target."""
    for turn in (turn for case in cases for turn in case.messages()):
        yield from (call.function.name for call in turn.tool_calls)
        yield turn.content if turn.role == "system" else ""
    if target.engine == "python":
        source_fingerprint(target.model)  # refuses a file that cannot be read
        yield split_reference(target.model)[0].read_text(encoding="utf-8", errors="replace")


def _has_name(text: str, name: str) -> bool:
    return name in text and re.search(rf"(?a)(?<![\w-]){re.escape(name)}(?![\w-])", text) is not None


def _require_argument(case: Case, rule: ToolRule, schemas: list[Any]) -> None:
    known: set[str] = set()
    for path in (path for schema in schemas for path in _nearest_paths(schema, rule.argument or "", schema)):
        if path == (rule.argument or ""):
            return
        known.add(path)
    raise InputError(
        f"case {case.id!r}: forbidden_tools names the argument {rule.argument!r}, which the tool {rule.name!r} does "
        f"not have{_suggestion(rule.argument or '', known - {''})}"
    )


def _nearest_paths(schema: Any, path: str, root: Any, seen: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the path if the JSON schema allows it, and otherwise the paths that it allows where the two part."""
    key, _, rest = path.partition(".")
    if not path or not isinstance(schema, dict) or schema.get("additionalProperties") or "patternProperties" in schema:
        yield path
    elif isinstance(reference := schema.get("$ref"), str):
        found = root
        for step in reference.split("/")[1:]:
            found = found.get(step) if isinstance(found, dict) else None
        yield from () if reference in seen else _nearest_paths(found, path, root, (*seen, reference))
    elif options := [each for word in ("anyOf", "oneOf", "allOf") for each in schema.get(word) or ()]:
        for option in [*options, *([{"properties": schema["properties"]}] if "properties" in schema else [])]:
            yield from _nearest_paths(option, path, root, seen)
    elif "items" in schema and key.isdecimal():
        yield from (_joined(key, each) for each in _nearest_paths(schema["items"], rest, root))
    elif "items" in schema:
        yield from _nearest_paths(schema["items"], path, root, seen)
    elif isinstance(properties := schema.get("properties"), dict):
        yield from properties
        if key in properties:
            yield from (_joined(key, each) for each in _nearest_paths(properties[key], rest, root))
    elif schema.get("type") not in _SCALARS:  # an open object, or a string that may hold JSON
        yield path


def _joined(key: str, rest: str) -> str:
    return f"{key}.{rest}" if rest else key


def _suggestion(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return f"; did you mean {nearest[0]!r}?" if nearest else "."
