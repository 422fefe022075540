"""Prints, tests and filters a template's values in the way that JavaScript does."""

import json
from collections.abc import Callable

from amis.readers.limits import MAX_CASE_CHARACTERS


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=(",", ": " if indent else ":"))


def shown(value: object) -> str:
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return ",".join(map(shown, value))
    return "" if value is None else value if isinstance(value, str) else to_json(value)


def holds(value: object) -> bool:
    return isinstance(value, list | dict) or bool(value)  # As in JavaScript.


def _joined(items: list[object], gap: str = "") -> str:
    if not isinstance(items, list) or len(items) * len(gap) > MAX_CASE_CHARACTERS:
        raise ValueError
    return gap.join(map(shown, items))


FILTERS: dict[str, Callable[..., object]] = {
    "default": lambda value, other: other if value is None else value,
    "dump": lambda value: to_json(value),
    "join": _joined,
    "length": lambda value: len(value or ""),
    "load": lambda text: json.loads(text),
    "lower": lambda value: shown(value).lower(),
    "safe": lambda value: value,
    "trim": lambda value: shown(value).strip(),
    "upper": lambda value: shown(value).upper(),
}


def member(owner: object, key: object) -> object:
    if isinstance(owner, dict):
        return owner.get(str(key))
    if isinstance(owner, list | str) and key == "length":
        return len(owner)
    return owner[key] if isinstance(owner, list) and isinstance(key, int) and 0 <= key < len(owner) else None
