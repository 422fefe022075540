"""Writes files atomically, and reads them with errors that name the file and the line."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from oracle.types.errors import InputError, first_problem

M = TypeVar("M", bound=BaseModel)

DRAFT_SUFFIX = ".draft"


def write_atomically(path: Path, content: str | Iterable[str]) -> None:
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        with draft.open("wb") as file:
            file.writelines(map(str.encode, [content] if isinstance(content, str) else content))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, record.model_dump_json(indent=2) + "\n")


def write_lines(path: Path, records: Iterable[BaseModel]) -> None:
    write_atomically(path, map(json_line, records))


def json_line(record: BaseModel) -> str:
    """Escapes the characters that some readers take for the end of a line."""
    text = record.model_dump_json()
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text + "\n"


def read_record(path: Path, kind: type[M]) -> M | None:
    return _parse(path.read_bytes(), kind, str(path)) if path.exists() else None


def read_lines(path: Path, kind: type[M]) -> list[M]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [_parse(line, kind, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _parse(content: bytes, kind: type[M], place: str) -> M:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        path, cause = first_problem(error)
        raise InputError(f"{place}: damaged: {'.'.join(path)} {cause}") from None
