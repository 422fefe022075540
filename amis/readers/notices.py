"""Collects the warnings that many cases may share, and logs each once with its first place and a count."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from amis.readers.columns import listing
from amis.readers.raw_value import RawValue

logger = logging.getLogger(__name__)

_places: ContextVar[dict[str, dict[str, None]]] = ContextVar("places")


@contextmanager
def gathering_notices() -> Iterator[None]:
    places: dict[str, dict[str, None]] = {}
    token = _places.set(places)
    try:
        yield
    finally:
        _places.reset(token)
    for cause, (first, *others) in places.items():
        logger.warning("%s: %s%s", first, cause, f" (and in {len(others):,} more places)" if others else "")


def notice(raw: RawValue, cause: str) -> None:
    _places.get().setdefault(cause, {})[raw.place] = None


def notice_other_keys(raw: RawValue, known: Collection[str]) -> None:
    if others := [key for key, value in raw.fields().items() if value and key not in known]:
        notice(raw, f"ignoring {listing(others)}")
