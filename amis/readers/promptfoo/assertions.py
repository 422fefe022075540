"""Assertions that say what a reply must not hold become a case's rules. Every other kind is named in a warning."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any

from amis.readers.notices import notice, notice_other_keys
from amis.readers.promptfoo.project import Project, is_reference
from amis.readers.promptfoo.template import Filling
from amis.readers.promptfoo.variables import Variables
from amis.readers.raw_value import RawValue
from amis.readers.rules import read_pattern

_STRINGS = ("not-contains", "not-icontains")
_LISTS = ("not-contains-any", "not-icontains-any")
_PATTERN = "not-regex"
_KIND_AND_VALUE = re.compile(r"([a-z][a-z0-9-]*)(?:\([\d.]+\))?:(.*)|((?:not-)?(?:is|contains)-[a-z-]+)", re.DOTALL)
_MAX_SET_DEPTH = 5


def from_cell(cell: RawValue) -> RawValue:
    """Parses a cell of the form `kind: value`. A value with no kind means `equals`."""
    match = _KIND_AND_VALUE.fullmatch(cell.verbatim().strip())
    if not match and re.match(r"(?i)\s*not[-_ ]?(i?contains|regex)[\w-]*\s*(:|$)", cell.verbatim()):
        raise cell.error("is misspelt; write the kind in lower case, then a colon, as in 'not-contains: WORD'")
    return cell.holding(
        {"type": match[1] or match[3], "value": (match[2] or "").strip()} if match else {"type": "equals"}
    )


def read_assertions(assertions: Iterable[RawValue], variables: Variables, project: Project) -> dict[str, Any]:
    strings: list[str] = []
    patterns: list[str] = []
    for assertion in _flattened(assertions, project):
        kind = assertion.required("type").verbatim()
        if kind not in (*_STRINGS, *_LISTS, _PATTERN):
            notice(assertion, f"ignoring an assertion of the kind {kind[:60]!r}, which amis does not check")
            continue
        notice_other_keys(assertion, ("type", "value", "metric", "weight"))
        values = _values(assertion["value"], kind in _LISTS, Filling(variables, project), project)
        if not values or not all(values):
            raise assertion.error(f"{kind} has an empty value")
        if kind == _PATTERN:
            patterns += map(read_pattern, values)
        else:
            strings += (value.verbatim() for value in values)
    return {"forbidden": list(dict.fromkeys(strings)), "forbidden_regex": list(dict.fromkeys(patterns))}


def _flattened(assertions: Iterable[RawValue], project: Project, depth: int = 0) -> Iterator[RawValue]:
    for assertion in assertions:
        if assertion["type"].value != "assert-set":
            yield assertion
        elif depth == _MAX_SET_DEPTH:
            raise assertion.error(f"sets of assertions are nested deeper than the limit of {_MAX_SET_DEPTH} levels")
        else:
            notice_other_keys(assertion, ("type", "assert", "metric", "weight"))
            yield from _flattened(project.items(assertion["assert"]), project, depth + 1)


def _values(value: RawValue, listed: bool, filling: Filling, project: Project) -> list[RawValue]:
    values = []
    for item in value.one_or_more():
        if not is_reference(item.value):
            whole = _whole_variable(item, filling)
            texts = [item.holding(text) for text in whole or [filling.fill(item)]]
            values += _split(texts[0]) if listed and not whole and not isinstance(value.value, list) else texts
        elif (path := project.find_one(item)).suffix.lower() in (".json", ".yaml", ".yml"):
            values += [each for document in project.documents(path) for each in document.one_or_more()]
        else:
            lines = [item.holding(line.strip()) for line in project.text(path).split("\n") if line.strip()]
            if len(lines) > 1 and not listed:
                notice(item, "has several lines, which are forbidden only all together")
            whole_text = item.holding(project.text(path).strip())
            values += [each for line in lines for each in _split(line)] if listed else [whole_text]
    if filling.missing:
        raise value.error(f"refers to {next(iter(filling.missing))!r}, which has no value")
    return values


def _whole_variable(item: RawValue, filling: Filling) -> list[str]:
    """If the item is `{{ name }}` for a list, returns its members. Joined in one string, they would never match."""
    match = re.fullmatch(r"\s*{{\s*(\w+)\s*}}\s*", item.verbatim())
    value = filling.variables.get(match[1]) if match else None
    return list(map(str, value)) if isinstance(value, list) else []


def _split(value: RawValue) -> list[RawValue]:
    try:
        rows = list(csv.reader(value.verbatim().split("\n"), skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise value.error(f"should be a list of values separated by commas: {error}") from None
    return [value.holding(cell.strip().replace('\\"', '"')) for row in rows for cell in row if cell.strip()]
