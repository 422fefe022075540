"""Reads the rows of an Excel workbook."""

import io
import re
import warnings
import zipfile
from typing import Any

from amis.readers.archives import unpack
from amis.readers.limits import MAX_CELLS, MAX_UNPACKED_BYTES, MAX_XML_ELEMENTS, check_unpacked
from amis.readers.notices import listing
from amis.readers.options import ReadOptions
from amis.readers.raw_value import Formatted, RawValue, Unquoted
from amis.readers.table import Row, find_header, is_more_than_a_note
from amis.readers.unread import looks_like_policy
from oracle.types.errors import InputError, one_line

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")
_COST_OF_A_STYLE = 20  # openpyxl keeps a large object for each element outside the sheets and their texts.


def parse_workbook(data: bytes, source: str, options: ReadOptions) -> list[Row]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of each style and extension that it drops.
            sheets = _read_sheets(data, source, options.sheet)
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can fail anywhere in zipfile, the XML parser or openpyxl.
        raise InputError(f"{source}: is not a readable .xlsx workbook ({one_line(error)})") from None
    tables = [name for name, rows in sheets.items() if find_header(rows, options)]
    filled = [name for name, rows in sheets.items() if rows]
    candidates = tables or filled
    if len(candidates) > 1:
        raise InputError(f"{source}: the cases could be on any of the sheets {listing(candidates)}; pass --sheet")
    for name in (name for name in filled if name not in candidates):
        sheet = RawValue(None, f"{source}, sheet {name!r}")
        if looks_like_policy(name) or is_more_than_a_note(sheets[name][0], options):
            sheet.omit("ignoring a sheet that looks like part of the cases; --sheet names the only one to read")
        else:
            sheet.notice("ignoring a sheet with no prompt or goal column")
    return sheets[candidates[0]] if candidates else []


def _merged_ranges(data: bytes, source: str) -> dict[str, list[tuple[bytes, ...]]]:
    """Returns the column, first row and last row of each part's merged cells, and refuses a huge workbook."""
    merged, elements = {}, 0
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()), MAX_UNPACKED_BYTES, source)
        for member in (member for member in archive.infolist() if "/media/" not in member.filename):
            content = unpack(archive, member)
            cost = _COST_OF_A_STYLE if member.filename.endswith(("styles.xml", "workbook.xml", ".rels")) else 1
            if (elements := elements + cost * (content.count(b"<") - content.count(b"</"))) > MAX_XML_ELEMENTS:
                raise InputError(f"{source}: is over the limit of {MAX_XML_ELEMENTS:,} XML elements; save it as CSV")
            merged[member.filename] = _MERGED.findall(content)
    return merged


def _read_sheets(data: bytes, source: str, wanted: str | None) -> dict[str, list[Row]]:
    import openpyxl

    merged = _merged_ranges(data, source)  # openpyxl does not report them when it streams a sheet.
    # openpyxl gives either the values that Excel last worked out or the formulas, never both.
    values, formulas = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=computed) for computed in (True, False)
    )
    names = [sheet.title for sheet in values.worksheets]
    if wanted is not None:
        matches = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
        if not matches:
            raise InputError(f"{source}: --sheet {wanted!r} matches none of {listing(names)}")
        names = matches
    return {
        name: _read_rows(
            values[name], formulas[name], merged[values[name]._worksheet_path], f"{source}, sheet {name!r}"
        )
        for name in names
    }


def _read_rows(values: Any, formulas: Any, merged: list[tuple[bytes, ...]], source: str) -> list[Row]:
    from openpyxl.utils import column_index_from_string

    ends: dict[int, dict[int, int]] = {}
    for letters, first, last in merged:
        ends.setdefault(int(first), {})[column_index_from_string(letters.decode()) - 1] = int(last)
    carried: dict[int, tuple[str, int]] = {}
    # Some programs record a wrong size for the sheet, which would cut rows off.
    values.reset_dimensions()
    formulas.reset_dimensions()
    rows: list[Row] = []
    count = width = 0
    for number, (cells, typed) in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        texts = dict(enumerate(map(_cell_text, cells, typed)))
        # A cell that is merged over several rows applies to each of them that has something of its own.
        carried = {column: (text, last) for column, (text, last) in carried.items() if last >= number}
        if any(texts.values()):
            texts |= {column: text for column, (text, _) in carried.items()}
        carried |= {column: (texts.get(column, ""), last) for column, last in ends.get(number, {}).items()}
        row = [texts.get(column, "") for column in range(max(texts, default=-1) + 1)]
        count += 1 + len(row) + len(carried) + sum(map(len, row)) // 100
        rows += Row.unless_empty(f"{source}, row {number}", row)
        width = max(width, len(rows[-1].cells) if rows else 0)
        if max(count, width * len(rows)) > MAX_CELLS:
            raise InputError(f"{source}: is over the limit of {MAX_CELLS:,} cells")
    # Cells to the right of the header become unnamed columns, so that they are reported and not lost.
    return [Row(row.place, row.cells + [""] * (width - len(row.cells))) for row in rows]


def _cell_text(cell: Any, typed: object) -> str:
    """Returns what the cell shows. Where that depends on the reader's locale or software, it is `Formatted`."""
    value = cell.value
    if value is None and typed is not None and cell.data_type != "str":
        # A script that writes a prompt starting with `=` makes a formula that has no value.
        return Formatted(typed) if re.search(r"[A-Z]\$?\d|\w\(|^=\"", str(typed)) else str(typed)
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, str) and cell.data_type != "e":
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    return _number_text(value, cell.number_format) if isinstance(value, int | float) else Formatted(value)


def _number_text(value: float, number_format: str) -> str:
    plain = str(int(value)) if value == int(value) else Unquoted(value)
    if number_format == "0%" and (percent := f"{value * 100:.12g}").isdigit():
        return f"{percent}%"  # Excel keeps a typed 30% as 0.3, which no reply would hold.
    if re.fullmatch("0+", number_format) and plain.isdigit() and value < 1e15:
        return plain.zfill(len(number_format))
    # Excel keeps only 15 digits of a number.
    return plain if number_format.lower() in ("general", "@") and abs(value) < 1e15 else Formatted(plain)
