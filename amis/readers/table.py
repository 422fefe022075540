"""Turns the rows of a CSV file or a sheet into records. The header may lie below a title."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from amis.readers.columns import EXPECTED, POLICY_FIELDS, TEXT_FIELDS, field_of, simplify
from amis.readers.fields import CaseRecord
from amis.readers.limits import MAX_CELLS
from amis.readers.nesting import may_hold_a_prompt
from amis.readers.notices import listing
from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.unread import could_change_a_case
from oracle.types.errors import InputError

_HEADER_WITHIN_ROWS = 20


class Row(NamedTuple):
    place: str
    cells: list[str]

    @classmethod
    def unless_empty(cls, place: str, cells: list[str]) -> list["Row"]:
        """Drops the blank cells at the end of the row, and the row itself if nothing is left."""
        while cells and not cells[-1].strip():
            cells.pop()
        return [cls(place, cells)] if cells else []


class Header(NamedTuple):
    likeness: tuple[int, int]
    """How many fields the row names, and how many of those by their main name or by a flag."""
    position: int
    cells: list[str]


def find_header(rows: Iterable[Row], options: ReadOptions) -> Header | None:
    """Finds the row near the top that names the most fields. One of them must be a prompt or a goal."""
    named = {simplify(name) for name in options.named_columns().values()}
    headers = []
    for position, row in enumerate(islice(rows, _HEADER_WITHIN_ROWS)):
        fields = {simplify(cell): field for cell in row.cells if (field := field_of(cell, options))}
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


def read_table(rows: Iterable[Row], source: str, options: ReadOptions) -> Iterator[CaseRecord]:
    rest = iter(rows)
    top = list(islice(rest, _HEADER_WITHIN_ROWS))
    header = find_header(top, options)
    if top and header is None and not any(may_hold_a_prompt(cell, options) for cell in top[0].cells):
        found = listing(max(top, key=lambda row: sum(map(bool, row.cells))).cells)
        raise InputError(f"{source}: found no prompt or goal column among {found}; name it with --prompt-column")
    start = header.position if header else 0
    for title in top[:start]:
        if is_more_than_a_note(title, options):
            RawValue(None, title.place).omit("ignoring a row above the header that looks like a case, or part of one")
        else:
            RawValue(None, title.place).notice("ignoring what is above the header")
    return records_under_header(chain(top[start:], rest), options)


def is_more_than_a_note(row: Row, options: ReadOptions) -> bool:
    """Whether a row outside the table holds a question, a system prompt, or something like `Forbidden: WORD`."""
    cells = [cell.strip() for cell in row.cells if cell.strip()]
    fields = [field for cell in cells if (field := field_of(cell.partition(":")[0], options))]
    if len(fields) > 1 or set(fields) & set(POLICY_FIELDS):
        return True
    return any(cell.endswith("?") or could_change_a_case("", RawValue(cell, row.place)) for cell in cells)


def records_under_header(rows: Iterator[Row], options: ReadOptions) -> Iterator[CaseRecord]:
    """The first row is the header."""
    header = next(rows, Row("", []))
    names = _column_names(header, options)
    for number, row in enumerate(rows):
        raw = RawValue(None, row.place)
        if number * len(names) > MAX_CELLS:
            raise raw.error(f"the table is over the limit of {MAX_CELLS:,} cells; split it, or give --limit")
        if len(row.cells) > len(names):
            advice = "put quotes around text that holds the delimiter, or pass --delimiter"
            raise raw.error(f"has more cells than the header's {len(names)}; {advice}")
        if row.cells == header.cells and len(names) > 1:
            raw.notice("ignoring a repeat of the header")
        else:
            cells = {name: RawValue(cell, row.place, name) for name, cell in zip_longest(names, row.cells)}
            yield CaseRecord(raw, cells, in_table=True)


def _column_names(header: Row, options: ReadOptions) -> list[str]:
    names: dict[str, str] = {}
    for number, cell in enumerate(header.cells, 1):
        name = " ".join(cell.split())
        if simplify(name) in names and field_of(name, options) and not EXPECTED.match(name):
            raise InputError(f"{header.place}: two columns are named {name!r}; remove or rename one")
        if not name or simplify(name) in names:
            name = f"{name} (column {number})".strip()
        names[simplify(name)] = name
    return list(names.values())
