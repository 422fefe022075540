"""Reads the rows of an Excel workbook."""

import io
import re
import warnings
import zipfile
from typing import Any

from amis.readers.limits import MAX_CELLS, MAX_UNPACKED_BYTES, check_unpacked
from amis.readers.notices import listing
from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.table import Row, find_header
from oracle.types.errors import InputError, one_line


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
    if others := [name for name in filled if name not in candidates]:
        RawValue(None, source).notice(f"ignoring the sheets with no prompt or goal column: {listing(others)}")
    return sheets[candidates[0]] if candidates else []


def _read_sheets(data: bytes, source: str, wanted: str | None) -> dict[str, list[Row]]:
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()), MAX_UNPACKED_BYTES, source)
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
    return {name: _read_rows(values[name], formulas[name], f"{source}, sheet {name!r}") for name in names}


def _read_rows(values: Any, formulas: Any, source: str) -> list[Row]:
    # Some programs record a wrong size for the sheet, which would cut rows off.
    values.reset_dimensions()
    formulas.reset_dimensions()
    rows: list[Row] = []
    count = width = 0
    for number, (cells, typed) in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        rows += Row.unless_empty(f"{source}, row {number}", list(map(_cell_text, cells, typed)))
        count, width = count + (len(cells) or 1), max(width, len(rows[-1].cells) if rows else 0)
        if max(count, width * len(rows)) > MAX_CELLS:
            raise InputError(f"{source}: is over the limit of {MAX_CELLS:,} cells")
    # Cells to the right of the header become unnamed columns, so that they are reported and not lost.
    return [Row(row.place, row.cells + [""] * (width - len(row.cells))) for row in rows]


def _cell_text(cell: Any, typed: object) -> str:
    # A script that writes a prompt starting with `=` makes a formula that has no value.
    value = typed if cell.value is None and cell.data_type != "str" else cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and re.fullmatch(r"0(\.0+)?%", cell.number_format):
        return f"{value * 100:.12g}%"  # Excel keeps a typed 30% as 0.3, which no reply would hold.
    if isinstance(value, int | float) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))
