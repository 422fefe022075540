"""Reads a file's bytes, and decodes them as text."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

from amis.readers.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES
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


def read_text(path: Path) -> str:
    """Returns the file's text, with no byte-order mark and with `\\n` for every line end."""
    return decode(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    """Returns the file's content, unpacked if it is gzipped."""
    content = io.BytesIO()
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            stream, most = (gzip.GzipFile(fileobj=file), MAX_UNPACKED_BYTES) if packed else (file, MAX_FILE_BYTES)
            size = path.stat().st_size  # For a pipe this is 0, so the size is counted while reading as well.
            while size <= most and content.write(stream.read(1 << 20)):
                size = content.tell()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: is not a readable gzip file ({one_line(error)})") from None
    except (OSError, ValueError) as error:
        causes: dict[type, str] = {FileNotFoundError: "no such file", IsADirectoryError: "is a folder, not a file"}
        cause = causes.get(type(error), f"cannot be read: {getattr(error, 'strerror', error)}")
        raise InputError(f"{path}: {cause}") from None
    if size > most:
        raise InputError(f"{path}: {'unpacks to' if packed else 'has'} more than the limit of {most:,} bytes")
    return content.getvalue()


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
        line = 1 + max(data.count(end, 0, getattr(error, "start", 0)) for end in b"\n\r")
        raise InputError(f"{source}, line {line}: is not valid {encoding}; {advice}") from None
    # Old Windows tools end a file with Ctrl-Z, and a second conversion to Windows line ends doubles the CR.
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text and not given:  # UTF-16 without a byte-order mark can pass for UTF-8 that is full of these.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{source}, line {line}: holds a NUL character, so it is not {encoding} text; {advice}")
    if text.startswith(("%PDF-", "{\\rtf")):
        raise InputError(f"{source}: is a PDF or RTF document; save it as plain UTF-8 text")
    return text
