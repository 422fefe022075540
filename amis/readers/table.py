"""Reads cases from the rows of a CSV file or a sheet. The header may lie below a title."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from amis.readers.cells import read_cell
from amis.readers.columns import EXPECTED, LENIENT_FIELDS, TEXT_FIELDS, field_of, listing, simplify
from amis.readers.fields import CaseRecord
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.raw_value import RawValue
from amis.readers.records import read_records
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

HEADER_WITHIN_ROWS = 20


class Row(NamedTuple):
    place: str
    cells: list[str]


class Header(NamedTuple):
    likeness: tuple[int, int]
    """How many fields the row names, and how many of those by their main name or by a flag."""
    position: int
    cells: list[str]


def find_header(rows: Iterable[Row], options: ReadOptions) -> Header | None:
    """Finds the row near the top that names the most fields. One of them must be a prompt or a goal."""
    named = {simplify(name) for name in options.named_columns().values()}
    headers = []
    for position, row in enumerate(islice(rows, HEADER_WITHIN_ROWS)):
        fields = {simplify(cell): field for cell in row.cells if (field := field_of(cell, options))}
        fields = {name: field for name, field in fields.items() if field not in LENIENT_FIELDS}
        exact = sum(name == field or name in named for name, field in fields.items())
        stray = position > 0 and len(fields) == 1 and not _stands_out(row.cells, bool(exact))
        if set(fields.values()) & set(TEXT_FIELDS) and not stray:
            headers.append(Header((len(fields), exact), position, row.cells))
    return max(headers, key=lambda header: header.likeness, default=None)


def _stands_out(cells: list[str], exact: bool) -> bool:
    """Whether a lower row with one known name is a header, and not a line of prose or JSON that holds the word."""
    if any(re.search(r'[":{]', cell) for cell in cells):
        return False
    return exact or (len(cells) > 1 and not any(cell.startswith(" ") or len(cell.split()) > 3 for cell in cells))


def missing_header(rows: list[Row], source: str, options: ReadOptions) -> InputError:
    if not rows:
        return InputError(f"{source}: holds no cases")
    widest = max(rows, key=lambda row: sum(map(bool, row.cells)))
    wanted = options.prompt_column or options.goal_column
    cause = f"no column is named {wanted!r}" if wanted else "found no prompt or goal column"
    return InputError(f"{source}: {cause} among {listing(widest.cells)}; name it with --prompt-column")


def read_table(rows: Iterable[Row], source: str, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
    """The caller has already dropped the empty rows."""
    rest = iter(rows)
    top = list(islice(rest, HEADER_WITHIN_ROWS))
    header = find_header(top, options)
    if header is None:
        raise missing_header(top, source, options)
    if header.position:
        titles = listing(" ".join(row.cells).strip() for row in top[: header.position])
        logger.warning("%s: ignoring what is above the header: %s", source, titles)
    records = _records(top[header.position], chain(top[header.position + 1 :], rest), options)
    cases = read_records(records, source, options, limit)
    if joined := [text for parsed in cases for text in parsed.case.forbidden if re.search(r"[;|]|,(?!\d)", text)]:
        logger.warning("%s: %r is one forbidden string; for several, put each on its own line", source, joined[0])
    return cases


def _records(header: Row, rows: Iterable[Row], options: ReadOptions) -> Iterator[CaseRecord]:
    names = column_names(header, options)
    # The lenient fields are parsed later, where a bad value gives a warning and not an error.
    fields = {name: None if field_of(name, options) in LENIENT_FIELDS else field_of(name, options) for name in names}
    for row in rows:
        if row.cells == header.cells and len(names) > 1:
            logger.warning("%s: ignoring a repeat of the header", row.place)
            continue
        cells = zip_longest(names, row.cells[: len(names)], fillvalue="")
        values = {
            name: read_cell(RawValue(cell, row.place, name), None if EXPECTED.match(name) else fields[name])
            for name, cell in cells
        }
        yield CaseRecord(RawValue(values, row.place), values)


def column_names(header: Row, options: ReadOptions) -> list[str]:
    names: dict[str, str] = {}
    for number, cell in enumerate(header.cells, 1):
        name = " ".join(cell.split())
        if simplify(name) in names and EXPECTED.match(name):
            name = f"{name} (column {number})"
        if simplify(name) in names and field_of(name, options) not in (None, *LENIENT_FIELDS):
            raise InputError(f"{header.place}: two columns are named {name!r}; remove or rename one")
        if not name or simplify(name) in names:
            name = f"column {number}"
        names[simplify(name)] = name
    return list(names.values())
