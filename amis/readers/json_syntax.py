"""Parses JSON and JSON Lines in the same way, as a sequence of one or more documents."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator

from amis.readers.limits import MAX_NESTING
from amis.readers.raw_value import RawValue, Unquoted
from oracle.types.errors import InputError

_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def parse_embedded(raw: RawValue) -> RawValue:
    """Parses a list that is held as text. pandas writes one in Python's syntax, which has single quotes."""
    text = raw.verbatim().strip()
    try:
        if re.match(r"[\s\[{]*'", text):
            with warnings.catch_warnings(action="ignore"):
                text = json.dumps(ast.literal_eval(text))
        return raw.holding([item.value for items in stream_json(text, raw.place) for item in items.one_or_more()])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise raw.error("starts as a list but is not one; write it as JSON") from None


def stream_json(text: str, source: str) -> Iterator[RawValue]:
    decoder = json.JSONDecoder(
        parse_int=Unquoted, parse_float=Unquoted, parse_constant=lambda _: None, object_pairs_hook=_mapping
    )
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        first = end == 0
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
            _check_depth(value)
        except json.JSONDecodeError as error:
            opened = f", in the value that starts on line {line}" if error.lineno != line else ""
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}{opened}"
            raise InputError(f"{source}, line {error.lineno}: bad JSON: {cause}") from None
        except (RecursionError, ValueError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
            raise InputError(f"{source}, from line {line}: bad JSON: {cause}") from None
        # If one document fills the file, "line 1" would not help to find a place inside it.
        fills_file = first and "\n" in text[start:end] and _GAP.fullmatch(text, end)
        yield RawValue(value, source if fills_file else f"{source}, line {line}")


def _mapping(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:60]!r} appears twice")
    return mapping


def _check_depth(value: object, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)
