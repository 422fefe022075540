"""From a path to text, however the file was saved."""

import codecs
import gzip
import io
import logging
import re
import zlib
from pathlib import Path

from amis.readers.limits import MAX_FILE_BYTES
from oracle.types.errors import InputError, one_line

logger = logging.getLogger(__name__)

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_GZIP_START = b"\x1f\x8b"
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", _GZIP_START, b"\xd0\xcf\x11\xe0", b"PAR1", b"\x89PNG", b"{\\rtf")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with `\\n` for every line end."""
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    data = _read_file(path)
    if not data.startswith(_GZIP_START):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: is not a readable gzip file ({one_line(error)})") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
    return data


def _read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to check beforehand.
            if len(data) <= MAX_FILE_BYTES:
                return data
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}") from None
    raise InputError(f"{path}: is over the limit of {MAX_FILE_BYTES:,} bytes")


def decode(data: bytes, source: str, encoding: str | None = None) -> str:
    binary = InputError(f"{source}: is not a text file; unpack it, or save it as UTF-8 text")
    if data.startswith(_BINARY_STARTS) or data[257:263] in (b"ustar\0", b"ustar "):  # The second is a tar archive.
        raise binary
    chosen = encoding or _guess_encoding(data)
    if not encoding and chosen == "cp1252" and _CONTROL_BYTES.search(data):
        raise binary
    try:
        text = data.decode(chosen)
    except LookupError:
        raise InputError(f"{source}: --encoding {encoding!r} is not a known text encoding") from None
    except ValueError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{source}, line {line}: is not valid {chosen}; save it as UTF-8 or pass --encoding") from None
    if not encoding and "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{source}, line {line}: holds a NUL, so it is not a text file; if it is, pass --encoding")
    if not encoding and chosen == "cp1252":
        logger.warning("%s: is not UTF-8, so it is read as Windows-1252", source)
    # Old Windows tools end a file with Ctrl-Z, and a second conversion to Windows line ends doubles the CR.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: in Latin text, every other byte is zero.
    head = data[:400]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    # A damaged UTF-8 file still has more sound characters than bad bytes. As Windows-1252 it would be garbled.
    sound = data.decode("utf-8", "ignore")
    bad_bytes = len(data) - len(sound.encode())
    return "cp1252" if bad_bytes > len(sound) - len(sound.encode("ascii", "ignore")) else "utf-8"
