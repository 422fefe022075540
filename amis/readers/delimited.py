"""Rows from CSV, whatever its delimiter."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from amis.readers.head import too_many_cases
from amis.readers.limits import MAX_CASES, MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from amis.readers.table import HEADER_WITHIN_ROWS, Header, Row, find_header, require_header
from oracle.types.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 100_000


def likeliest_header(text: str, options: ReadOptions) -> Header | None:
    return max(_headers(text, _DELIMITERS, options).values(), key=lambda header: header.likeness, default=None)


def parse_plain_table(text: str, source: str) -> list[Row]:
    """A table whose first row is its header, whatever names that has."""
    delimiter = max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    first = next(_rows(text, source, delimiter), None)
    return list(_checked_rows(text, source, delimiter, Header((0, 0), 0, first.cells))) if first else []


def parse_delimited(text: str, source: str, options: ReadOptions, whole: bool) -> Iterator[Row]:
    """Unless the `whole` table is wanted, a row is checked only when it is taken."""
    delimiters = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter) or _DELIMITERS
    if options.delimiter and (len(delimiters) != 1 or delimiters in '"\r\n'):
        raise InputError(f"{source}: --delimiter should be one character or 'tab', not {options.delimiter!r}")
    headers = _headers(text, delimiters, options)
    if not headers:
        commonest = max(delimiters, key=text[:_HEAD_CHARACTERS].count)
        top = list(islice(_rows(text, source, commonest), HEADER_WITHIN_ROWS))
        headers = {commonest: require_header(top, source, options)}
    # A header of one column fits every delimiter, and then the rows below decide.
    best = max(header.likeness for header in headers.values())
    first, *others = (delimiter for delimiter, header in headers.items() if header.likeness == best)

    chosen = first
    if whole or (others and first in text):
        chosen, count = _first_that_fits(text, source, {mark: headers[mark] for mark in (first, *others)})
        if whole and count > MAX_CASES + HEADER_WITHIN_ROWS:
            raise too_many_cases(source)
    return _checked_rows(text, source, chosen, headers[chosen])


def _first_that_fits(text: str, source: str, headers: dict[str, Header]) -> tuple[str, int]:
    """The delimiter, and the number of rows as far as it matters."""
    errors = []
    for delimiter, header in headers.items():
        rows = islice(_checked_rows(text, source, delimiter, header), MAX_CASES + HEADER_WITHIN_ROWS + 1)
        try:
            return delimiter, sum(1 for _ in rows)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _headers(text: str, delimiters: str, options: ReadOptions) -> dict[str, Header]:
    head = text[:_HEAD_CHARACTERS]
    return {mark: header for mark in delimiters if (header := find_header(_rows(head, "", mark), options))}


def _checked_rows(text: str, source: str, delimiter: str, header: Header) -> Iterator[Row]:
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    for position, row in enumerate(_rows(text, source, delimiter, strict=True, spaced=spaced)):
        if position > header.position and any(cell.strip() for cell in row.cells[width:]):
            raise InputError(
                f"{row.place}: has more cells than the header's {width}; "
                f"put quotes around text that holds {delimiter!r}, or pass --delimiter"
            )
        yield row


def _rows(text: str, source: str, delimiter: str, *, strict: bool = False, spaced: bool = False) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES)  # The default refuses a long prompt before our own limit can.
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(f"{source}, line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: bad CSV: {str(error).expandtabs(1)}; "
            'close each quoted cell, and write a quote inside it as ""'
        ) from None
