"""Parses YAML safely. Unlike in YAML 1.1, `1e-4` is a number, while `no`, `007` and `12:30` are text."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from amis.readers.decoding import read_text
from amis.readers.limits import MAX_ALIASED_VALUES, MAX_NESTING
from amis.readers.raw_value import Unquoted
from oracle.types.errors import InputError

if TYPE_CHECKING or yaml.__with_libyaml__:
    from yaml import CSafeLoader as _SafeLoader
else:
    from yaml import SafeLoader as _SafeLoader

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


class _SettingsLoader(_SafeLoader):
    yaml_implicit_resolvers = _resolvers(_TEXT_TYPES | _BARE_TYPES)


class _TextLoader(_SafeLoader):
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


def parse_yaml_as_text(text: str, source: str) -> list[object]:
    """Returns every document, with numbers and booleans left as they were written."""
    return _parse(text, source, _TextLoader)


def _parse(text: str, source: str, loader: type[_SafeLoader]) -> list[object]:
    try:
        _check_structure(text)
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


@dataclass
class _Extent:
    """How large a value is once its aliases are expanded."""

    anchor: str | None = None
    size: int = 1
    depth: int = 0
    children: int = 0
    keys: set[str] | None = None


def _check_structure(text: str) -> None:
    """Refuses repeated keys, deep nesting and aliases that expand too far, before any value is built."""
    anchors: dict[str | None, _Extent] = {}
    parents = [_Extent()]
    aliased = 0
    for event in yaml.parse(text, _SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append(_Extent(event.anchor, keys=set() if isinstance(event, yaml.MappingStartEvent) else None))
            anchors.pop(event.anchor, None)
            _check_depth(len(parents) - 1, event)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            value = parents.pop()
            value.depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            value = _Extent(event.anchor, size=1 + len(event.value) // _CHARACTERS_A_VALUE)
            _check_key(parents[-1], event)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _problem(f"the alias *{event.anchor} is undefined or contains itself", event)
            value = anchors[event.anchor]
            aliased += value.size
            if aliased > MAX_ALIASED_VALUES:
                raise _problem(f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values", event)
            _check_depth(len(parents) - 1 + value.depth, event)
        else:
            continue
        anchors[value.anchor] = value
        parents[-1].size += value.size
        parents[-1].depth = max(parents[-1].depth, value.depth)
        parents[-1].children += 1


def _check_depth(depth: int, event: yaml.Event) -> None:
    if depth > MAX_NESTING:
        raise _problem(f"nested deeper than the limit of {MAX_NESTING} levels", event)


def _check_key(parent: _Extent, event: yaml.ScalarEvent) -> None:
    if parent.keys is not None and parent.children % 2 == 0:
        if event.value in parent.keys:
            raise _problem(f"the key {event.value[:60]!r} appears twice", event)
        parent.keys.add(event.value)


def _problem(cause: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=event.start_mark)
