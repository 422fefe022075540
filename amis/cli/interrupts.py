"""Makes Ctrl-C, or a scheduler's stop, end a command as an interruption wherever it lands."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_SECONDS_TO_RAISE_AGAIN = 0.05


@contextmanager
def interruptible() -> Iterator[None]:
    """Raises an interrupt again if a library wrapped it in its own error, or Python dropped it in a finaliser."""
    received: list[int] = []
    report_unraisable = sys.unraisablehook

    def interrupt(number: int, _frame: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt

    def raise_again(dropped: "sys.UnraisableHookArgs") -> None:
        if not (received and isinstance(dropped.exc_value, KeyboardInterrupt)):
            report_unraisable(dropped)
            return
        # Raised now, it would land in this hook and be dropped again.
        timer = threading.Timer(_SECONDS_TO_RAISE_AGAIN, signal.raise_signal, received[-1:])
        timer.daemon = True
        timer.start()

    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, interrupt) for number in numbers}
    sys.unraisablehook = raise_again
    try:
        yield
    except Exception:
        if received:
            raise KeyboardInterrupt from None
        raise
    finally:
        sys.unraisablehook = report_unraisable
        for number, handler in handlers.items():
            signal.signal(number, handler)
