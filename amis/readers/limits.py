"""Limits on the size of input. They are far above real use, and stop a huge file before it fills the memory."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from oracle.types.errors import InputError

Item = TypeVar("Item")

MAX_FILE_BYTES = 500_000_000
MAX_CASES = 1_000_000
MAX_CASE_CHARACTERS = 1_000_000
MAX_NESTING = 100
MAX_LINES = 10_000_000
MAX_JSON_VALUES = 5_000_000
MAX_YAML_VALUES = 1_000_000
MAX_ALIASED_VALUES = 2_000_000
MAX_UNPACKED_BYTES = 100_000_000
MAX_XML_ELEMENTS = 3_000_000
MAX_CELLS = 5_000_000
MAX_EXPANDED_CHARACTERS = 200_000_000


def take_cases(items: Iterable[Item], source: str, limit: int | None = None) -> list[Item]:
    """Returns the first `limit` items, or all of them, and refuses more than `MAX_CASES`."""
    taken = list(islice(items, min(limit or MAX_CASES + 1, MAX_CASES + 1)))
    check_count(len(taken), source)
    return taken


def count_first(items: Iterable[object], text: str, source: str) -> None:
    """If the text is long enough for too many cases, counts its items without keeping any, which takes no memory."""
    if (lines := text.count("\n")) > MAX_LINES:
        raise InputError(f"{source}: is over the limit of {MAX_LINES:,} lines; split it, or give --limit")
    if max(lines, text.count("{")) > MAX_CASES:
        spare = 100  # A header and a title are no cases.
        check_count(sum(1 for _ in islice(items, spare, spare + MAX_CASES + 1)), source)


def check_count(cases: int, source: str) -> None:
    if cases > MAX_CASES:
        raise InputError(f"{source}: is over the limit of {MAX_CASES:,} cases; split it, or give --limit")


def check_unpacked(size: int, most: int, source: str) -> None:
    if size > most:
        raise InputError(f"{source}: unpacks to more than the limit of {most:,} bytes")
