"""Tells code that waits for a server when the cases of the current batch will have spent their time budgets."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

OUT_OF_TIME = "no answer within the time budget"


class OutOfTime(Exception):
    """A batch was dropped, because all its cases had spent their time budgets."""


class Deadline(NamedTuple):
    seconds: float
    """The time that was left when the batch began."""
    ends: float
    """The moment at which it runs out, on the clock of `time.monotonic`."""


deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def ending_within(seconds: float | None) -> Iterator[None]:
    token = deadline.set(None if seconds is None else Deadline(seconds, time.monotonic() + seconds))
    try:
        yield
    finally:
        deadline.reset(token)
