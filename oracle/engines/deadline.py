"""When the cases of the batch in hand have spent their time budgets, for whatever waits on another program."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

OUT_OF_TIME = "no answer within the time budget"

deadline: ContextVar[float | None] = ContextVar("deadline", default=None)
"""By `time.monotonic`."""


@contextmanager
def ending_within(seconds: float | None) -> Iterator[None]:
    token = deadline.set(None if seconds is None else time.monotonic() + seconds)
    try:
        yield
    finally:
        deadline.reset(token)
