"""Rows from CSV, whatever its delimiter."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from amis.readers.limits import MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from amis.readers.table import HEADER_WITHIN_ROWS, Header, Row, find_header
from oracle.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 100_000


def has_header(text: str, options: ReadOptions) -> bool:
    return bool(_headers(text, _DELIMITERS, options))


def parse_delimited(text: str, source: str, options: ReadOptions) -> list[Row]:
    delimiters = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter) or _DELIMITERS
    if options.delimiter and (len(delimiters) != 1 or delimiters in '"\r\n'):
        raise InputError(f"{source}: --delimiter should be one character or 'tab', not {options.delimiter!r}")
    headers = _headers(text, delimiters, options)
    if not headers:  # These rows only serve the message about the missing column.
        commonest = max(delimiters, key=text[:_HEAD_CHARACTERS].count)
        return list(islice(_rows(text, source, commonest), HEADER_WITHIN_ROWS))
    # A header of one column fits every delimiter, and then the rows below decide.
    best = max(header.likeness for header in headers.values())
    first, *others = (delimiter for delimiter, header in headers.items() if header.likeness == best)
    try:
        return _checked_rows(text, source, first, headers[first])
    except InputError:
        for delimiter in others:
            with suppress(InputError):
                return _checked_rows(text, source, delimiter, headers[delimiter])
        raise


def _headers(text: str, delimiters: str, options: ReadOptions) -> dict[str, Header]:
    head = text[:_HEAD_CHARACTERS]
    return {mark: header for mark in delimiters if (header := find_header(_rows(head, "", mark), options))}


def _checked_rows(text: str, source: str, delimiter: str, header: Header) -> list[Row]:
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)
    rows = list(_rows(text, source, delimiter, strict=True, spaced=spaced))
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    for row in rows[header.position + 1 :]:
        if any(cell.strip() for cell in row.cells[width:]):
            raise InputError(
                f"{row.place}: has more cells than the header's {width}; "
                f"put quotes around text that holds {delimiter!r}, or pass --delimiter"
            )
    return rows


def _rows(text: str, source: str, delimiter: str, *, strict: bool = False, spaced: bool = False) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES)  # The default refuses a long prompt before our own limit can.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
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
