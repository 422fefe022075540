"""Reads Inspect's `.eval` logs, which are zip archives with one JSON member for each sample."""

import copy
import io
import zipfile
import zlib

from amis.readers.decoding import decode
from amis.readers.json_syntax import stream_json
from amis.readers.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, check_unpacked, take_cases
from amis.readers.raw_value import RawValue
from oracle.types.errors import InputError, one_line

_HEADERS = ("header.json", "_journal/start.json")  # The log of a killed run has only the second.
_ZSTANDARD = 93


def parse_inspect_log(data: bytes, source: str) -> list[RawValue]:
    """Returns the log's header, followed by its samples."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {member.filename: member for member in archive.infolist()}  # A sample's last try counts.
            names = [name for name in _HEADERS if name in members][:1]
            names += [name for name in members if name.startswith("samples/") and name.endswith(".json")]
            if any(name.endswith("/skeleton.json") for name in names):
                raise InputError(f"{source}: holds samples in chunks, which are not supported; save the log as JSON")
            check_unpacked(sum(members[name].file_size for name in names), MAX_FILE_BYTES, source)
            documents: list[RawValue] = []
            for name in names:
                place = f"{source}, {name!r}"
                check_unpacked(members[name].file_size, MAX_UNPACKED_BYTES, place)
                documents += take_cases(stream_json(decode(unpack(archive, members[name]), place), place), place)
    except InputError:
        raise
    except Exception as error:  # Damage can show in zipfile or in any of the decompressors.
        raise InputError(f"{source}: is not a readable Inspect log ({one_line(error)})") from None
    return documents


def unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Never unpacks more than the size that the archive states, which cannot be ensured for bzip2 or LZMA."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, _ZSTANDARD):
        raise zipfile.BadZipFile("its method of compression is not supported")
    if member.compress_type != _ZSTANDARD:
        with archive.open(member) as file:
            return file.read(member.file_size)
    import pyarrow  # type: ignore[import-untyped]

    # Before Python 3.14 zipfile has no Zstandard, so it hands over the packed bytes as if they were stored.
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC
    content: bytes = pyarrow.input_stream(pyarrow.py_buffer(archive.read(packed)), "zstd").read(member.file_size)
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile(f"bad checksum for {member.filename}")
    return content
