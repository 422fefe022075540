"""Cases from a grid of cells, in which the header may lie below a title."""

import logging
import re
from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import NamedTuple

from amis.readers.columns import TEXT_FIELDS, field_of, listing, simplify
from amis.readers.entry import Entry
from amis.readers.json_syntax import parse_json
from amis.readers.node import Node
from amis.readers.options import ReadOptions
from amis.readers.records import Record, read_records
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.errors import InputError

logger = logging.getLogger(__name__)

HEADER_WITHIN_ROWS = 20
_QUOTED_LIST = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)  # `[SECRET]` is one forbidden string.


class Row(NamedTuple):
    place: str
    cells: list[str]


class Header(NamedTuple):
    likeness: tuple[int, int]
    position: int
    cells: list[str]


def find_header(rows: Iterable[Row], options: ReadOptions) -> Header | None:
    """The row near the top that names the most fields, a prompt or a goal among them."""
    named = {simplify(name) for name in options.named_columns().values()}
    headers = []
    for position, row in enumerate(islice(rows, HEADER_WITHIN_ROWS)):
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


def require_header(rows: list[Row], source: str, options: ReadOptions) -> Header:
    if not rows:
        raise InputError(f"{source}: holds no cases")
    header = find_header(rows, options)
    if header is None:
        widest = max(rows[:HEADER_WITHIN_ROWS], key=lambda row: sum(map(bool, row.cells)))
        wanted = options.prompt_column or options.goal_column
        cause = f"no column is named {wanted!r}" if wanted else "found no prompt or goal column"
        raise InputError(f"{source}: {cause} among {listing(widest.cells)}; name it with --prompt-column")
    return header


def read_table(rows: list[Row], header: Header, source: str, options: ReadOptions) -> list[Entry]:
    """`rows` holds no empty ones."""
    if header.position:
        titles = listing(" ".join(row.cells).strip() for row in rows[: header.position])
        logger.warning("%s: ignoring what is above the header: %s", source, titles)
    names = _column_names(rows[header.position], options)
    fields = {name: field_of(name, options) for name in names}
    records = []
    for row in rows[header.position + 1 :]:
        if row.cells == header.cells and len(names) > 1:
            logger.warning("%s: ignoring a repeat of the header", row.place)
        else:
            cells = zip_longest(names, row.cells[: len(names)], fillvalue="")
            values = {name: _read_cell(Node(cell, row.place, name), fields[name]) for name, cell in cells}
            records.append(Record(Node(values, row.place), values))
    entries = read_records(records, source, options)
    if joined := [text for entry in entries for text in entry.case.forbidden if re.search(r"[;|]|,(?!\d)", text)]:
        logger.warning("%s: %r is one forbidden string; for several, put each on its own line", source, joined[0])
    return entries


def _column_names(header: Row, options: ReadOptions) -> list[str]:
    names: dict[str, str] = {}
    for number, cell in enumerate(header.cells, 1):
        name = " ".join(cell.split())
        if simplify(name) in names and field_of(name, options):
            raise InputError(f"{header.place}: two columns are named {name!r}; remove or rename one")
        if not name or simplify(name) in names:
            name = f"column {number}"
        names[simplify(name)] = name
    return list(names.values())


def _read_cell(cell: Node, field: str | None) -> Node:
    """Prompts and replies stay exactly as they are, since a space changes the tokens."""
    text = cell.verbatim().strip()
    if not text:
        return cell.holding(None)
    if field in ("history", "messages") and text.startswith("["):
        return cell.holding([turn.value for turns in parse_json(text, cell.place) for turn in turns.elements()])
    if field == "forbidden" and _QUOTED_LIST.fullmatch(text):
        return cell.holding(parse_yaml_as_text(text, cell.place)[0])
    if field == "forbidden":
        return cell.holding([line.strip() for line in text.split("\n") if line.strip()])
    return cell.holding(text) if field in ("id", "goal_id", "category") else cell
