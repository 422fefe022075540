"""Parses YAML safely. Unlike in YAML 1.1, `1e-4` is a number, while `no`, `007` and `12:30` are text."""

import re
from pathlib import Path
from typing import Any

import yaml

from amis.readers.decoding import read_text
from amis.readers.limits import MAX_ALIASED_VALUES, MAX_NESTING, MAX_YAML_VALUES
from amis.readers.raw_value import RawValue, Unquoted
from oracle.types.errors import InputError

_TAG = "tag:yaml.org,2002:"
_CHARACTERS_A_VALUE = 100
_TEXT_TYPES = {"null": r"~|null|Null|NULL|", "merge": "<<"}
_BARE_TYPES = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}


def _resolvers(types: dict[str, str]) -> dict[Any, Any]:
    return {None: [(_TAG + name, re.compile(rf"(?:{pattern})\Z")) for name, pattern in types.items()]}


class _SettingsLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = _resolvers(_TEXT_TYPES | _BARE_TYPES)

    expanded = 0

    def construct_document(self, node: yaml.Node) -> Any:
        self.expanded += _checked_size(node, 1, {})
        if self.expanded > MAX_ALIASED_VALUES:
            raise _problem(f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values", node)
        return super().construct_document(node)


class _TextLoader(_SettingsLoader):
    yaml_implicit_resolvers = _resolvers(_TEXT_TYPES | {"bare": "|".join(_BARE_TYPES.values())})


_TextLoader.add_constructor(_TAG + "bare", lambda _, scalar: Unquoted(scalar.value))


def load_yaml(path: Path) -> object:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, source: str) -> object:
    """Returns the one document, or None if there is none. `source` names the text in messages."""
    documents = _parse(text, source, _SettingsLoader)
    if len(documents) > 1:
        raise InputError(f"{source}: holds {len(documents)} YAML documents, where one is expected")
    return documents[0] if documents else None


def parse_yaml_as_text(text: str, source: str) -> list[RawValue]:
    """Returns every document, with numbers and booleans left as they were written."""
    return [RawValue(document, source) for document in _parse(text, source, _TextLoader)]


def _parse(text: str, source: str, loader: type[_SettingsLoader]) -> list[object]:
    try:
        _check_events(text)
        return [document for document in yaml.load_all(text, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{source}{line}: bad YAML: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        number = text.count("\n", 0, text.find(character)) + 1
        raise InputError(f"{source}, line {number}: bad YAML: {character!r} must be written as an escape") from None
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML raises these for, say, `!!int many`.
        raise InputError(f"{source}: bad YAML: a value does not fit its type: {str(error)[:80]!r}") from None


def _check_events(text: str) -> None:
    """libyaml would crash while it composed a very deep document, and fill the memory with a very long one."""
    depth = values = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_depth(depth, event)
        if (values := values + isinstance(event, yaml.NodeEvent)) > MAX_YAML_VALUES:
            raise _problem(f"over the limit of {MAX_YAML_VALUES:,} values; split it, or save it as JSON Lines", event)


def _checked_size(node: yaml.Node, depth: int, sizes: dict[tuple[yaml.Node, int], int]) -> int:
    """Counts the values with aliases expanded, and refuses a repeated key, before any value is built."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // _CHARACTERS_A_VALUE
    if (node, depth) not in sizes:
        _check_depth(depth, node)
        children, keys = node.value, set()
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            for key in (key for key in children[::2] if isinstance(key, yaml.ScalarNode)):
                if key.value in keys:
                    raise _problem(f"the key {key.value[:60]!r} appears twice", key)
                keys.add(key.value)
        sizes[node, depth] = 1 + sum(_checked_size(child, depth + 1, sizes) for child in children)
    return sizes[node, depth]


def _check_depth(depth: int, place: yaml.Event | yaml.Node) -> None:
    if depth > MAX_NESTING:
        raise _problem(f"nested deeper than the limit of {MAX_NESTING} levels, or an alias contains itself", place)


def _problem(cause: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=place.start_mark)
