"""Reading no more of a long file than `--limit` needs, where the rest cannot change the first cases."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from amis.readers.columns import field_of
from amis.readers.limits import MAX_CASES
from amis.readers.node import Node
from amis.readers.options import ReadOptions
from oracle.types.errors import InputError

Item = TypeVar("Item")
_MOST_KEYS = 200


def too_many_cases(source: str) -> InputError:
    return InputError(f"{source}: is over the limit of {MAX_CASES:,} cases; split it, or give --limit")


def all_within_limit(items: Iterable[Item], source: str) -> list[Item]:
    taken = list(islice(items, MAX_CASES + 1))
    if len(taken) > MAX_CASES:
        raise too_many_cases(source)
    return taken


def first_within_limit(items: Iterable[Item], source: str, limit: int | None) -> list[Item]:
    return all_within_limit(islice(items, limit and min(limit, MAX_CASES + 1)), source)


def shows_every_key(text: str, head: list[Node], options: ReadOptions) -> bool:
    """Whether the first documents of a JSON text have all its keys. A later one could change which is the prompt."""
    outer = {key for document in head if isinstance(document.value, dict) for key in document.value}
    inner = {key for document in head for key in _keys(document.value) if not field_of(key, options)}
    if len(known := outer | inner) > _MOST_KEYS:
        return False
    another_key = '"' + "".join(f'(?<!"{re.escape(key)}")' for key in known) + r"\s*:"
    bare_prompt = outer and "prompt" not in outer and re.search(r'\n[^\S\n]*+["\[]', text)
    return not bare_prompt and not re.search(another_key, text)


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from chain(value, *map(_keys, value.values()))
    elif isinstance(value, list):
        yield from chain(*map(_keys, value))
