"""Checks and fingerprints a GGUF file without loading it."""

import re
from pathlib import Path

from oracle.targets.hub.fingerprints import fingerprint_of_files
from oracle.types.errors import InputError

_MAGIC = b"GGUF"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def gguf_fingerprint(name: str) -> str:
    """Hashes the whole file and its shards. GGUF is recognised by content, since Ollama's files have no suffix."""
    path = Path(name)
    if not path.is_file():
        cause = "this is a folder" if path.is_dir() else "no such file"
        raise InputError(f"model {name}: {cause}; engine llama.cpp takes a GGUF file, or api_base for a running server")
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InputError(f"model {name}: not a GGUF file")
    except OSError as error:
        raise InputError(f"model {name}: {error.strerror}") from error
    if shard := _SHARD.fullmatch(path.name):
        stem, count = shard.groups()
        return fingerprint_of_files([path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))])
    return fingerprint_of_files([path])
