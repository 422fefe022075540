"""A chat model that amis can only wait for: so many calls at once, within the time budget, until an interrupt."""

import asyncio
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed

from oracle.targets.base import ChatReply, Request, Target
from oracle.targets.deadline import OUT_OF_TIME, deadline
from oracle.targets.event_loop import start
from oracle.types.errors import RunError


class EndpointTarget(Target):
    def __init__(self, concurrency: int, timeout: float) -> None:
        self._concurrency, self._timeout = concurrency, timeout
        self._too_late = ChatReply(outcome="failed", error=f"no answer in the timeout of {timeout:g} s")

    @abstractmethod
    async def _answer(self, request: Request, stop: threading.Event) -> ChatReply | None:
        """None once `stop` is set. Raises RunError for what every other call would meet too."""

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, ChatReply]]:
        turns, stop, budget = asyncio.Semaphore(self._concurrency), threading.Event(), deadline.get()

        async def in_turn(request: Request) -> ChatReply | None:
            try:
                async with asyncio.timeout_at(budget.ends if budget else None), turns:
                    return None if stop.is_set() else await self._answer(request, stop)
            except TimeoutError:
                return ChatReply(outcome="failed", error=OUT_OF_TIME)
            except RunError:
                stop.set()
                raise

        futures, fatal = {}, None
        try:
            for index, request in enumerate(requests):
                futures[start(in_turn(request))] = index
            # Calls in flight are paid for, so they are handed over before any error is raised.
            for future in as_completed(futures):
                try:
                    if reply := future.result():
                        yield futures[future], reply
                except RunError as error:
                    fatal = fatal or error
        finally:
            stop.set()
            for future in futures:
                future.cancel()
        if fatal:
            raise fatal
