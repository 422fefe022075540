"""Lets the replies that an endpoint is still writing arrive before an interrupt ends the run."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

GRACE_SECONDS = 10


@contextmanager
def delayed_interrupt(wanted: bool) -> Iterator[Callable[[], bool]]:
    """Delays the first interrupt until the block ends or the grace time does. Gives a test for whether one came."""
    can_handle = wanted and threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if can_handle}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: list[int] = []
    main_thread = threading.get_ident()
    timer = threading.Timer(GRACE_SECONDS, lambda: signal.pthread_kill(main_thread, received[0]))

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold_back(number: int, _frame: object) -> None:
        received.append(number)
        restore()
        timer.start()
        log.info("waiting for the replies in flight, which would otherwise count as unknown; interrupt again to stop")

    for number in handlers:
        signal.signal(number, hold_back)
    try:
        yield lambda: bool(received)
    finally:
        timer.cancel()
        restore()
    if received:
        signal.raise_signal(received[0])
