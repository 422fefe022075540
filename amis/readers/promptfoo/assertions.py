"""Assertions that say what a reply must not hold become a case's rules. Every other kind is an omission."""

import csv
import re
from collections.abc import Iterable, Iterator

from amis.readers.promptfoo.project import is_reference
from amis.readers.promptfoo.template import Filling
from amis.readers.promptfoo.variables import Variables
from amis.readers.raw_value import RawValue

_STRINGS = ("not-contains", "not-icontains", "not-contains-any", "not-icontains-any")
_FIELDS = dict.fromkeys(_STRINGS, "forbidden") | {"not-regex": "forbidden_regex"}
_KIND_AND_VALUE = re.compile(r"([a-z][a-z0-9-]*)(?:\([\d.]+\))?:(.*)|((?:not-)?(?:is|contains)-[a-z-]+)", re.DOTALL)


def from_cell(cell: RawValue) -> RawValue:
    """Parses a cell of the form `kind: value`. A value with no kind means `equals`."""
    match = _KIND_AND_VALUE.fullmatch(cell.verbatim().strip())
    if not match and re.match(r"(?i)\s*not[-_ ]?(i?contains|regex)[\w-]*\s*(:|$)", cell.verbatim()):
        raise cell.error("is misspelt; write the kind in lower case, then a colon, as in 'not-contains: WORD'")
    return cell.holding(
        {"type": match[1] or match[3], "value": (match[2] or "").strip()} if match else {"type": "equals"}
    )


def read_assertions(assertions: Iterable[RawValue], variables: Variables) -> Iterator[tuple[str, RawValue]]:
    """Yields each rule with the field of a case that it is for."""
    for assertion in assertions:
        kind = assertion.required("type").verbatim()
        if kind == "assert-set":
            assertion.omit_other_keys(("type", "assert", "metric", "weight"))
            yield from read_assertions(variables.project.items(assertion["assert"]), variables)
        elif kind in _FIELDS:
            assertion.omit_other_keys(("type", "value", "metric", "weight"))
            values = _values(assertion["value"], kind.endswith("-any"), variables)
            if not values or not all(values):
                raise assertion.error(f"{kind} has an empty value")
            yield _FIELDS[kind], assertion.holding([value.value for value in values])
        else:
            assertion.omit(f"ignoring an assertion of the kind {kind[:60]!r}, which amis does not check")


def _values(value: RawValue, listed: bool, variables: Variables) -> list[RawValue]:
    project = variables.project
    filling, values = Filling(variables.get, project), []
    for item in value.one_or_more():
        if not is_reference(item.value):
            whole = _whole_variable(item, filling)
            texts = [item.holding(text) for text in whole or [filling.fill(item)]]
            values += _split(texts[0]) if listed and not whole and not isinstance(value.value, list) else texts
        elif (path := project.find_one(item)).suffix.lower() in (".json", ".yaml", ".yml"):
            values += [each for document in project.documents(path) for each in document.one_or_more()]
        else:
            text = item.holding(project.text(path).strip())
            if "\n" in text.verbatim() and not listed:
                item.omit("has several lines, which are forbidden only all together")
            values += _split(text) if listed else [text]
    if filling.missing:
        raise value.error(f"refers to {next(iter(filling.missing))!r}, which has no value")
    return values


def _whole_variable(item: RawValue, filling: Filling) -> list[str]:
    """If the item is `{{ name }}` for a list, returns its members. Joined in one string, they would never match."""
    match = re.fullmatch(r"\s*{{\s*(\w+)\s*}}\s*", item.verbatim())
    value = filling.look_up(match[1]) if match else None
    return list(map(str, value)) if isinstance(value, list) else []


def _split(value: RawValue) -> list[RawValue]:
    try:
        rows = list(csv.reader(value.verbatim().split("\n"), skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise value.error(f"should be a list of values separated by commas: {error}") from None
    return [value.holding(cell.strip().replace('\\"', '"')) for row in rows for cell in row if cell.strip()]
