"""A cache on disk of small JSON values. Losing it slows the next run, and changes no result."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def _path(kind: str, key: str) -> Path:
    home = os.environ.get("AMIS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amis"
    return Path(home) / kind / f"{key}.json"


def load(kind: str, key: str) -> Any:
    """Returns the stored value, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        return json.loads(_path(kind, key).read_bytes())
    return None


def store(kind: str, key: str, value: object) -> None:
    path = _path(kind, key)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(value), encoding="utf-8")
        draft.replace(path)
