"""Fingerprints of a model's weights. Stored runs are resumed by them, so the way they are computed must not change."""

import hashlib
import re
from pathlib import Path

from oracle.targets import cache
from oracle.targets.hub.source import ADAPTER_CONFIG, CONFIG, Location, Source, adapter_weights, weight_files
from oracle.types.errors import InputError
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings

_SINGLE_FILE = "model.safetensors"
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def weight_fingerprints(source: Source, settings: ModelSettings) -> dict[str, str]:
    base, adapter = source.base, source.adapter
    # A Hub snapshot's folder is named after its commit.
    found = {"weights": _of_folder(base, settings) if base.is_folder else Path(base.file(CONFIG) or "").parent.name}
    if adapter:
        weights = adapter_weights(adapter)
        found["adapter"] = fingerprint_of_files([weights.with_name(ADAPTER_CONFIG), weights])
    return found


def _of_folder(location: Location, settings: ModelSettings) -> str:
    folder, config = Path(location.name), location.read(CONFIG) or {}
    weights = weight_files(folder)
    # An index, or the config, may name files in a subfolder.
    chosen = config.get("transformers_weights") or ""
    indexes = [*_INDEXES, chosen] if chosen.endswith(".json") else _INDEXES
    shards = {folder / str(name) for index in indexes for name in _shard_names(location, index)}
    weights += sorted(path for path in {*shards, folder / chosen} - set(weights) if path.is_file())
    if not weights and not settings.api_base:
        raise InputError(f"model {folder}: the folder holds no weights")
    others = _shard_names(location, _INDEXES[0]) - {_SINGLE_FILE}
    if (folder / _SINGLE_FILE).exists() and any((folder / name).exists() for name in others):
        raise InputError(
            f"model {folder}: it holds two sets of weights, {_SINGLE_FILE} and shards; remove the stale one"
        )
    code = sorted(folder.glob("*.py")) if settings.trust_remote_code and config.get("auto_map") else []
    return fingerprint_of_files([folder / CONFIG, *weights, *code])


def _shard_names(location: Location, index: str) -> set[str]:
    names = (location.read(index) or {}).get("weight_map")
    return set(map(str, names.values())) if isinstance(names, dict) else set()


def fingerprint_of_files(paths: list[Path]) -> str:
    try:
        return digest(list(map(_file_hash, paths)), length=40)
    except OSError as error:
        raise InputError(f"model file {error.filename}: {error.strerror}") from error


def _file_hash(path: Path) -> str:
    """Returns the file's SHA-256, which is cached until the file changes."""
    stat = path.stat()
    key = digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino, length=32)
    known = cache.load("files", key)
    if isinstance(known, str) and re.fullmatch("[0-9a-f]{64}", known):
        return known
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    cache.store("files", key, found)
    return found
