"""Collects what a reader leaves out. A notice is harmless, while an omission changes a case or its policy."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_places: ContextVar[dict[tuple[str, bool], dict[str, None]]] = ContextVar("places")


@contextmanager
def gathering_notices() -> Iterator[list[str]]:
    """At the end, logs each cause once with its first place and a count, and fills the list with the omissions."""
    places: dict[tuple[str, bool], dict[str, None]] = {}
    omissions: list[str] = []
    token = _places.set(places)
    try:
        yield omissions
    finally:
        _places.reset(token)
    for (cause, is_omission), (first, *others) in places.items():
        sentence = f"{first}: {cause}" + (f" (and in {len(others):,} more places)" if others else "")
        logger.warning("%s", sentence)
        if is_omission:
            omissions.append(sentence)


@contextmanager
def silenced_notices() -> Iterator[None]:
    """For reading a file that the user did not write, and could not mend."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def record(place: str, cause: str, *, is_omission: bool) -> None:
    """The cause may name keys, but must not quote a user's text, since it ends up in public logs."""
    _places.get().setdefault((cause, is_omission), {})[place] = None


def is_comment(name: str) -> bool:
    """Whether a column or a key is named as a note for people."""
    return bool(re.fullmatch(r"[\W_]*(notes?|comments?|remarks?)\W*", name, re.IGNORECASE))


def listing(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "")
