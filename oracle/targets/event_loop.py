"""The event loop that requests wait on. A request can be dropped at any moment, and none keeps the process alive."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class _DaemonThreads(ThreadPoolExecutor):
    """Runs each call on a daemon thread. At exit Python waits for an ordinary pool, even if it hangs."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


def new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    return loop


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """The loop has a thread of its own, since the caller may be inside an event loop, as in a notebook."""
    loop = new_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts a coroutine on the shared loop. Cancelling the future cancels the coroutine."""
    return asyncio.run_coroutine_threadsafe(work, _shared_loop())
