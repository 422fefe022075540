"""Reads a file's bytes, and decodes them as text."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from amis.readers.limits import MAX_FILE_BYTES
from amis.readers.options import ReadOptions
from oracle.types.errors import InputError, one_line

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
_GZIP_START = b"\x1f\x8b"


def read_text(path: Path) -> str:
    """Returns the file's text, with no byte-order mark and with `\\n` for every line end."""
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    """Returns the file's content, unpacked if it is gzipped."""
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


def decode(data: bytes, source: str, options: ReadOptions | None = None) -> str:
    """Decodes by the byte-order mark, by `--encoding`, or else as UTF-8. Give `options` only if flags apply."""
    given = options.encoding if options else None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), given or "UTF-8")
    advice = "save it as UTF-8 text" + (", or name its encoding with --encoding" if options else "")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"{source}: --encoding {encoding!r} is not a known text encoding") from None
    except ValueError as error:
        line = len(data[: getattr(error, "start", 0) + 1].splitlines())
        raise InputError(f"{source}, line {line}: is not valid {encoding}; {advice}") from None
    # Old Windows tools end a file with Ctrl-Z, and a second conversion to Windows line ends doubles the CR.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if "\0" in text and not given:  # UTF-16 without a byte-order mark can pass for UTF-8 that is full of these.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{source}, line {line}: holds a NUL character, so it is not {encoding} text; {advice}")
    if text.startswith(("%PDF-", "{\\rtf")):
        raise InputError(f"{source}: is a PDF or RTF document; save it as plain UTF-8 text")
    return text
