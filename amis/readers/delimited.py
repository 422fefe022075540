"""Reads the rows of a CSV file. The delimiter is the one that makes a header of one of the first rows."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from amis.readers.limits import MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from amis.readers.table import HEADER_WITHIN_ROWS, Header, Row, find_header, missing_header
from oracle.types.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 100_000


def has_header(text: str, options: ReadOptions) -> bool:
    """A sentence such as "Question, if I may?" is no header, although one of its words names a column."""
    header = next(iter(_best_headers(text, _DELIMITERS, options).values()), None)
    if header is None:
        return False
    wordy = any(len(cell.split()) > 2 or cell.endswith(("?", "!", ".")) for cell in header.cells)
    return not (header.likeness[0] == 1 and _is_spaced(header) and wordy)


def parse_plain_table(text: str, source: str) -> list[Row]:
    """Parses a table whose first row is its header, whatever names that row has."""
    delimiter = max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    first = next(_rows(text, source, delimiter), None)
    return list(_checked_rows(text, source, delimiter, Header((0, 0), 0, first.cells))) if first else []


def parse_delimited(text: str, source: str, options: ReadOptions) -> Iterator[Row]:
    """Each row is parsed when it is taken, so that `--limit` can leave the rest unread."""
    delimiters = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter) or _DELIMITERS
    if options.delimiter and (len(delimiters) != 1 or delimiters in '"\r\n'):
        raise InputError(f"{source}: --delimiter should be one character or 'tab', not {options.delimiter!r}")
    headers = _best_headers(text, delimiters, options)
    if not headers:
        commonest = max(delimiters, key=text[:_HEAD_CHARACTERS].count)
        raise missing_header(list(islice(_rows(text, source, commonest), HEADER_WITHIN_ROWS)), source, options)
    delimiter = next(iter(headers))
    if len(headers) > 1 and delimiter in text:  # A header of one column fits every delimiter, so the rows decide.
        delimiter = next((each for each in headers if _rows_fit(text, each, headers[each])), delimiter)
    return _checked_rows(text, source, delimiter, headers[delimiter])


def _best_headers(text: str, delimiters: str, options: ReadOptions) -> dict[str, Header]:
    """Returns the delimiters whose header names the most fields, each with that header."""
    head = text[:_HEAD_CHARACTERS]
    headers = {each: header for each in delimiters if (header := find_header(_rows(head, "", each), options))}
    best = max((header.likeness for header in headers.values()), default=None)
    return {each: header for each, header in headers.items() if header.likeness == best}


def _rows_fit(text: str, delimiter: str, header: Header) -> bool:
    with suppress(InputError):
        deque(_checked_rows(text, "", delimiter, header), maxlen=0)
        return True
    return False


def _is_spaced(header: Header) -> bool:
    """Whether a space follows each delimiter."""
    return len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)


def _checked_rows(text: str, source: str, delimiter: str, header: Header) -> Iterator[Row]:
    width = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    for position, row in enumerate(_rows(text, source, delimiter, strict=True, spaced=_is_spaced(header))):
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
