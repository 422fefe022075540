"""Checks and fingerprints a GGUF file without loading it."""

import re
from pathlib import Path

from oracle.targets.hub.fingerprints import fingerprint_of_files
from oracle.types.errors import InputError

_MAGIC = b"GGUF"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LARGEST_HEADER = 64 << 20
# The header's entry for the file's type: the key, the code for a 32-bit number, and F32, F16 or BF16.
_UNQUANTISED = re.compile(rb"general\.file_type\x04\0\0\0[\x00\x01\x20]\0\0\0")


class GgufFile:
    """A file and its shards. GGUF is recognised by content, since Ollama's files have no suffix."""

    def __init__(self, name: str) -> None:
        path = Path(name)
        if not path.is_file():
            cause = "this is a folder" if path.is_dir() else "no such file"
            raise InputError(
                f"model {name}: {cause}; engine llama.cpp takes a GGUF file, or api_base for a running server"
            )
        try:
            with path.open("rb") as file:
                header = file.read(_LARGEST_HEADER)
        except OSError as error:
            raise InputError(f"model {name}: {error.strerror}") from error
        if not header.startswith(_MAGIC):
            raise InputError(f"model {name}: not a GGUF file")
        self.is_quantised = not _UNQUANTISED.search(header)
        self._shards = [path]
        if shard := _SHARD.fullmatch(path.name):
            stem, count = shard.groups()
            self._shards = [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
        self.fingerprint = fingerprint_of_files(self._shards)

    def can_hold(self, weight_bytes: int) -> bool:
        """Whether the size on disk is that of these weights and a header."""
        return 0 <= sum(shard.stat().st_size for shard in self._shards) - weight_bytes <= _LARGEST_HEADER
