"""When the cases of the batch in hand have spent their time budgets, for whatever waits on another program."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

OUT_OF_TIME = "no answer within the time budget"


class OutOfTime(Exception):
    """A batch was dropped, with every one of its cases out of time."""


class Deadline(NamedTuple):
    seconds: float
    """What was left when the batch began."""
    ends: float
    """By `time.monotonic`."""


deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def ending_within(seconds: float | None) -> Iterator[None]:
    token = deadline.set(None if seconds is None else Deadline(seconds, time.monotonic() + seconds))
    try:
        yield
    finally:
        deadline.reset(token)
