"""Reads the records of a Parquet file."""

import math
from collections.abc import Iterator
from itertools import count

from amis.readers.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_UNPACKED_BYTES, check_count, check_unpacked
from amis.readers.raw_value import RawValue, Unquoted
from oracle.types.errors import InputError, one_line

_BATCH_ROWS = 64  # Batches are small, since a long value that is stored once may be repeated in every row.


def parse_parquet(data: bytes, source: str, limit: int | None) -> Iterator[RawValue]:
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{source}: two columns are named {repeated[0][:60]!r}; remove or rename one")
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        check_unpacked(sum(group.total_byte_size for group in groups), MAX_FILE_BYTES, source)
        wanted = min(limit or file.metadata.num_rows, file.metadata.num_rows)
        check_count(wanted, source)
        values = sum(group.column(column).num_values for group in groups for column in range(group.num_columns))
        if values * wanted > MAX_CELLS * file.metadata.num_rows:
            raise InputError(f"{source}: is over the limit of {MAX_CELLS:,} cells; split it, or give --limit")
        size, numbers = 0, count(1)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            check_unpacked(size := size + batch.nbytes, MAX_FILE_BYTES, source)
            check_unpacked(batch.nbytes, MAX_UNPACKED_BYTES, source)
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield RawValue({name: _plain(cell) for name, cell in row.items()}, f"{source}, row {next(numbers)}")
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
