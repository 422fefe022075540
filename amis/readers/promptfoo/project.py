"""Loads the files that a promptfoo config refers to. Only data files under the config's own folder may be read."""

import os
import re
from functools import cache
from pathlib import Path

from amis.readers.decoding import read_text
from amis.readers.json_syntax import stream_json
from amis.readers.limits import MAX_EXPANDED_CHARACTERS
from amis.readers.raw_value import RawValue
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.errors import InputError

FILE = "file://"
YAML_SUFFIXES = (".yaml", ".yml")
CODE = re.compile(r"\.(py|[cm]?[jt]s|[jt]sx|sh|bash|exe|bat|cmd|ps1|rb|pl|go)(:[\w.:]+)?$|^(exec|package):", re.I)
_MEDIA = re.compile(r"\.(pdf|jpe?g|png|gif|bmp|webp|svg|tiff?|mp[34]|webm|ogg|mov|avi|mkv|wav|m4a|flac)$", re.I)


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith(FILE)


class Project:
    def __init__(self, config: Path) -> None:
        self.folder = config.parent
        self._read_text = cache(read_text)
        self._work = 0

    def spend(self, work: int, raw: RawValue) -> None:
        """Counts characters read or written, so that a small config cannot take all the time or memory."""
        self._work += work
        if self._work > MAX_EXPANDED_CHARACTERS:
            raise raw.error(f"the config expands past the limit of {MAX_EXPANDED_CHARACTERS:,} characters")

    def find(self, reference: RawValue, base: Path | None = None) -> list[Path]:
        """Returns the files that a path or a glob names."""
        name = reference.verbatim().removeprefix(FILE).replace("\\", "/")
        shown = repr(name[:120])
        if CODE.search(name):
            raise reference.error(f"{shown} is code, which amis never runs; put what it gives in a data file")
        if "://" in name:
            raise reference.error(f"{shown} is not a local file; save it beside the config")
        outside = reference.error(f"{shown} is outside the config's folder; move it there")
        try:
            root = self.folder.resolve()
            wanted = Path(os.path.normpath((base or self.folder).resolve() / name))
            if not wanted.is_relative_to(root):
                wanted = wanted.resolve()
            if not wanted.is_relative_to(root):
                raise outside
            found = [wanted] if wanted.exists() else _matches(root, wanted.relative_to(root))
            if not all(path.resolve().is_relative_to(root) for path in found):
                raise outside
            files = [path for path in found if path.is_file()]
        except (OSError, ValueError, RuntimeError) as error:  # A loop of links raises RuntimeError.
            raise reference.error(f"{shown} cannot be read: {getattr(error, 'strerror', error)}") from None
        if not files:
            raise reference.error(f"{shown} matches no file")
        for file in (each.name for path in files for each in (path, path.resolve())):
            if CODE.search(file) or _MEDIA.search(file):
                raise reference.error(f"{file!r} is code or media, and amis reads only text and data")
        return [self.folder / path.relative_to(root) for path in files]

    def find_one(self, reference: RawValue) -> Path:
        first, *others = self.find(reference)
        if others:
            raise reference.error(f"matches {len(others) + 1} files, where one is expected")
        return first

    def text(self, path: Path) -> str:
        self.spend(len(text := self._read_text(path)), RawValue(None, str(path)))
        return text

    def text_of(self, raw: RawValue) -> str:
        return self.text(self.find_one(raw)) if is_reference(raw.value) else raw.verbatim()

    def documents(self, path: Path) -> list[RawValue]:
        if path.suffix.lower() in YAML_SUFFIXES:
            return parse_yaml_as_text(self.text(path), str(path))
        if path.suffix.lower() in (".json", ".jsonl"):
            return list(stream_json(self.text(path), str(path)))
        raise InputError(f"{path}: should be a .yaml, .json or .jsonl file")

    def items(self, raw: RawValue, base: Path | None = None) -> list[RawValue]:
        """Returns the mappings in a list. An item that names a file is replaced by the mappings in that file."""
        items = []
        for item in raw.one_or_more():
            if isinstance(item.value, str):
                documents = [document for path in self.find(item, base) for document in self.documents(path)]
                items += [each for document in documents for each in document.one_or_more()]
            else:
                items.append(item)
        return items


def _matches(root: Path, pattern: Path) -> list[Path]:
    """As in a shell, a wildcard passes over hidden names."""
    found = (path.relative_to(root) for path in root.glob(str(pattern)))
    return sorted(root / path for path in found if all(part[0] != "." or part in pattern.parts for part in path.parts))
