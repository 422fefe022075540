"""Writes files atomically, and reads them with errors that name the file and the line."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from amis.store.shared import SharedValues
from oracle.types.errors import InputError, first_problem

M = TypeVar("M", bound=BaseModel)

DRAFT_SUFFIX = ".draft"


def refuse_links(folder: Path) -> None:
    """In someone else's folder, a link could make amis read or overwrite a file outside it."""
    with os.scandir(folder) as entries:
        for entry in entries:
            is_plain = entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False)
            if not is_plain and not entry.name.endswith(DRAFT_SUFFIX):
                raise InputError(
                    f"{entry.path}: a run folder may not hold a link or a device; put the file itself there"
                )


def write_atomically(path: Path, content: str | bytes | Iterable[str]) -> None:
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        draft.unlink(missing_ok=True)  # it may be a link, which opening it would follow
        with draft.open("xb") as file:
            pieces = [content] if isinstance(content, str | bytes) else content
            file.writelines(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json(indent=2) + "\n")


def write_lines(path: Path, records: Iterable[BaseModel]) -> None:
    shared = SharedValues()
    write_atomically(path, (json_line(record, shared) for record in records))


def json_line(record: BaseModel, shared: SharedValues) -> str:
    """Escapes the characters that some readers take for the end of a line."""
    text = record.model_dump_json(context=shared)
    for character in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text + "\n"


def read_record(path: Path, kind: type[M]) -> M | None:
    return _parse(path.read_bytes(), kind, str(path)) if path.exists() else None


def read_lines(path: Path, kind: type[M]) -> list[M]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    shared = SharedValues()
    return [_parse(line, kind, f"{path}, line {n}", shared) for n, line in enumerate(lines, 1) if line.strip()]


def _parse(content: bytes, kind: type[M], place: str, shared: SharedValues | None = None) -> M:
    try:
        return kind.model_validate_json(content, context=shared)
    except ValidationError as error:
        path, cause = first_problem(error)
        raise InputError(f"{place}: damaged: {'.'.join(path)} {cause}") from None
