"""Parses JSON and JSON Lines in the same way, as a sequence of one or more documents."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator

from amis.readers.limits import MAX_CASE_CHARACTERS, MAX_CASES, MAX_JSON_VALUES, MAX_NESTING
from amis.readers.raw_value import RawValue, Unquoted
from oracle.types.errors import InputError

_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_NEXT_MARK = re.compile(r"""(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+"?)*+(.|\Z)""", re.DOTALL)  # It skips over strings.


def parse_embedded(raw: RawValue) -> RawValue:
    """Parses a list or a mapping that is held as text. pandas writes these in Python's syntax, with single quotes."""
    if not isinstance(raw.value, str):
        return raw
    text = raw.verbatim().strip()
    try:
        if re.match(r"[\s\[{]*'", text) and len(text) <= MAX_CASE_CHARACTERS:
            with warnings.catch_warnings(action="ignore"):
                text = json.dumps(ast.literal_eval(text))
        [document] = stream_json(text, raw.place)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise raw.error("should hold one list or mapping in JSON") from None
    return raw.holding(document.value)


def stream_json(text: str, source: str) -> Iterator[RawValue]:
    decoder = json.JSONDecoder(
        parse_int=Unquoted, parse_float=Unquoted, parse_constant=lambda _: None, object_pairs_hook=_mapping
    )
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        first = end == 0
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            _check_size(text, start)
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            opened = f", in the value that starts on line {line}" if error.lineno != line else ""
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}{opened}"
            raise InputError(f"{source}, line {error.lineno}: bad JSON: {cause}") from None
        except ValueError as error:
            raise InputError(f"{source}, from line {line}: {error}") from None
        # If one document fills the file, "line 1" would not help to find a place inside it.
        fills_file = first and "\n" in text[start:end] and _GAP.fullmatch(text, end)
        yield RawValue(value, source if fills_file else f"{source}, line {line}")


def _mapping(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"bad JSON: the key {key[:60]!r} appears twice")
    return mapping


def _check_size(text: str, start: int) -> None:
    """Counts a document's commas and brackets, so that a huge one is refused before it is built."""
    lengths: list[int] = []
    values = 0
    for mark in _NEXT_MARK.finditer(text, start) if text[start] in "[{" else ():
        if mark[1] in ("[", "{"):
            lengths.append(0)
        elif mark[1] != ",":
            lengths.pop()
            if not lengths or not mark[1]:
                return
            continue
        lengths[-1] += 1
        values += 1
        if len(lengths) > MAX_NESTING:
            raise ValueError(f"is nested deeper than the limit of {MAX_NESTING} levels")
        if lengths[-1] > MAX_CASES:
            raise ValueError(f"holds a list over the limit of {MAX_CASES:,} items; split it")
        if values > MAX_JSON_VALUES:
            raise ValueError(f"is over the limit of {MAX_JSON_VALUES:,} values; split it, or save it as JSON Lines")
