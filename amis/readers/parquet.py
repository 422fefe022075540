"""Reads the records of a Parquet file."""

import math
from collections.abc import Iterator
from typing import Any

from amis.readers.cells import read_cell
from amis.readers.columns import LENIENT_FIELDS, field_of
from amis.readers.limits import MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue, Unquoted
from oracle.types.errors import InputError, one_line

PARQUET_START = b"PAR1"
_BATCH_ROWS = 64  # Batches are small, since a long value that is stored once may be repeated in every row.


def parse_parquet(data: bytes, source: str, options: ReadOptions) -> Iterator[RawValue]:
    for number, row in enumerate(_rows(data, source), 1):
        place = f"{source}, row {number}"
        cells = {name: RawValue(_plain(value), place, name) for name, value in row.items()}
        for name, cell in cells.items():
            if (field := field_of(name, options)) not in LENIENT_FIELDS:
                cells[name] = read_cell(cell, field)
        yield RawValue({name: cell.value for name, cell in cells.items()}, place)


def _rows(data: bytes, source: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # type: ignore[import-untyped]

    too_large = InputError(f"{source}: unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{source}: two columns are named {repeated[0][:60]!r}; remove or rename one")
        if sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)) > MAX_FILE_BYTES:
            raise too_large
        size = 0
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            if (size := size + batch.nbytes) > MAX_FILE_BYTES:
                raise too_large
            yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{source}: is not a readable Parquet file ({one_line(error)})") from None


def _plain(value: object) -> object:
    """Converts a value to what the JSON parser would have given for it."""
    if isinstance(value, dict):  # Parquet gives each mapping in a column the keys of all the others, as nulls.
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, float):  # A column of whole numbers turns to floats where it has a gap.
        return Unquoted(int(value) if value.is_integer() else value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return Unquoted(value) if isinstance(value, int) else str(value)
