"""Limits on the wait for a store. MLflow's own timeout misses a server that drips bytes, and all that is not HTTP."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from amis.views.tracking.location import Location
from oracle.types.errors import RunError

T = TypeVar("T")

_SERVER_SECONDS = 8
_LOCAL_SECONDS = 30  # past MLflow's own wait for a locked database
_UPDATE_SECONDS = 60
_UPLOAD_SECONDS, _SLOWEST_BYTES_A_SECOND = 15, 100_000  # on top: both ends may first have to load a storage library


class NoAnswer(RunError):
    """The store hangs, or is too slow to wait for."""


class Deadline:
    """For each call and, unless it is `patient`, for all the calls of one update."""

    def __init__(self, location: Location, patient: bool) -> None:
        usual = _LOCAL_SECONDS if location.database else _SERVER_SECONDS
        self._each = float(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or usual)
        self._left = math.inf if patient else max(_UPDATE_SECONDS, self._each)

    def call(self, function: Callable[[], T], bytes_sent: int = 0) -> T:
        """A call that is given up on stays behind in its thread, until the process ends."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        allowed = self._each + (_UPLOAD_SECONDS + bytes_sent / _SLOWEST_BYTES_A_SECOND if bytes_sent else 0)
        started = time.monotonic()
        Thread(target=work, daemon=True).start()
        if not wait([outcome], min(allowed, self._left)).done:
            raise NoAnswer(f"no answer in {allowed:.0f} s" if allowed <= self._left else "it is too slow to wait for")
        self._left -= time.monotonic() - started
        return outcome.result()


class TimedClient:
    """A client whose every method keeps to a deadline."""

    def __init__(self, client: Any, deadline: Deadline) -> None:
        self._client, self._deadline = client, deadline

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed(*arguments: Any, bytes_sent: int = 0, **options: Any) -> Any:
            return self._deadline.call(partial(getattr(self._client, name), *arguments, **options), bytes_sent)

        return timed
