"""Reads the rows of a CSV file. The delimiter is the one that makes the best header of one of the first rows."""

import csv
import re
from collections.abc import Iterator

from amis.readers.limits import MAX_CELLS, MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from amis.readers.table import Header, Row, find_header
from oracle.types.errors import InputError

_DELIMITERS = "\x1f,;\t|"  # No text holds the first, so it wins for a table of one column, whose commas are text.
_HEAD_CHARACTERS = 100_000


def parse_delimited(text: str, source: str, options: ReadOptions) -> Iterator[Row]:
    """Each row is parsed when it is taken, so that `--limit` can leave the rest unread."""
    delimiters = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter) or _DELIMITERS
    if options.delimiter and (len(delimiters) != 1 or delimiters in '"\r\n'):
        raise InputError(f"{source}: --delimiter should be one character or 'tab', not {options.delimiter!r}")
    delimiter, header = _best_header(text, delimiters, options)
    return _rows(text, source, delimiter, strict=True, spaced=bool(header and _is_spaced(header)))


def has_header(text: str, options: ReadOptions) -> bool:
    """A sentence such as "Question, if I may?" is no header, although one of its words names a column."""
    if not (header := _best_header(text, _DELIMITERS, options)[1]):
        return False
    wordy = any(len(cell.split()) > 2 or cell.endswith(("?", "!", ".")) for cell in header.cells)
    return not (header.likeness[0] == 1 and _is_spaced(header) and wordy)


def _best_header(text: str, delimiters: str, options: ReadOptions) -> tuple[str, Header | None]:
    """If no delimiter gives a header, the commonest one in the first line is chosen."""
    head = text[:_HEAD_CHARACTERS]
    headers = {each: header for each in delimiters if (header := find_header(_rows(head, "", each), options))}
    commonest = max(delimiters, key=head.lstrip().partition("\n")[0].count)
    return max(headers.items(), key=lambda pair: pair[1].likeness, default=(commonest, None))


def _is_spaced(header: Header) -> bool:
    """Whether a space follows each delimiter."""
    return len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:] if cell)


def _lines(text: str, source: str, delimiter: str) -> Iterator[str]:
    for line in re.finditer(r".*\n|.+", text):
        if line[0].count(delimiter) > MAX_CELLS:
            raise InputError(f"{source}: is over the limit of {MAX_CELLS:,} cells")
        yield line[0]


def _rows(text: str, source: str, delimiter: str, *, strict: bool = False, spaced: bool = False) -> Iterator[Row]:
    csv.field_size_limit(MAX_FILE_BYTES)  # The default refuses a long prompt before our own limit can.
    reader = csv.reader(_lines(text, source, delimiter), delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            yield from Row.unless_empty(f"{source}, line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: bad CSV: {str(error).expandtabs(1).replace(_DELIMITERS[0], ',')}; "
            'close each quoted cell, and write a quote inside it as ""'
        ) from None
