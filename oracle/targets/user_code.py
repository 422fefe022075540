"""Loads the function or class that a user names as FILE.py:NAME, for the python engine."""

import hashlib
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from oracle.types.errors import InputError, one_line


def load_object(reference: str) -> object:
    path, name = split_reference(reference)
    module = _load_module(path.resolve(), source_fingerprint(reference))
    if not hasattr(module, name):
        raise InputError(f"{path}: it defines no {name}")
    return getattr(module, name)


def source_fingerprint(reference: str) -> str:
    path, _ = split_reference(reference)
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:40]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InputError(f"{reference}: the python engine takes FILE.py:NAME")
    return Path(os.path.expanduser(file)), name  # noqa: PTH111 - pathlib's raises for a name such as ~data


@cache
def _load_module(path: Path, fingerprint: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"amis_user_{fingerprint[:12]}", path)
    assert spec is not None, "a .py file always has a loader"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        # The file can import modules from its own folder. That folder comes last, so that it hides no library.
        sys.path.append(str(path.parent))
    try:
        # Python's bytecode cache checks only the file's time and size, and can be stale, so compile the source.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: importing it failed with {one_line(error)}") from None
    return module
