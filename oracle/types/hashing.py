"""Content hashes, for ids, cache keys and random streams. Stored runs depend on their values."""

import hashlib
import json


def digest(*parts: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def derive_seed(*parts: object) -> int:
    """A seed that depends on the parts alone, and fits the 31 bits that every provider accepts."""
    return int(digest(*parts, length=8), 16) >> 1


def stream_seed(*parts: object) -> int:
    """A seed of 64 bits, for an engine. With fewer, two of a long run's draws could share their random numbers."""
    return int(digest(*parts, length=16), 16)
