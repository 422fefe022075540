"""What runs inside one Ray worker: its own engine and batcher. It writes no file, and hands everything back."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from amis.workers.local import Job, LocalWorkers
from oracle.assignment import Assignment
from oracle.chat.base import ChatReply, ChatRequest
from oracle.chat.recorded import CallLog
from oracle.result import Result
from oracle.session import Session
from oracle.settings import ModelSettings

_SECONDS_A_TURN = 1.0


@dataclass
class Report:
    results: list[Result]
    calls: dict[str, ChatReply]
    has_room: bool


class Worker(LocalWorkers):
    def begin(self, job: Job, known_calls: dict[str, ChatReply]) -> None:
        self._new_calls: dict[str, ChatReply] = {}
        log = CallLog(dict(known_calls), self._new_calls.__setitem__)
        self._session = Session.open(self, job.target, job.settings, job.threshold, log)
        self._batcher = self._session.batcher()

    def advance(self, assignments: Sequence[Assignment], more_are_waiting: bool) -> Report:
        """Take on these cases, and work until there is something to hand back or room for more."""
        for assignment in assignments:
            self._batcher.add(self._session.task(assignment))
        results: list[Result] = []
        deadline = time.monotonic() + _SECONDS_A_TURN
        while not (results or self._new_calls or self._batcher.idle or time.monotonic() > deadline):
            if more_are_waiting and self._batcher.has_room:
                break
            results += self._batcher.step()
        calls = self._new_calls.copy()
        self._new_calls.clear()
        return Report(results, calls, self._batcher.has_room)

    def complete(self, settings: ModelSettings, requests: Sequence[ChatRequest]) -> list[ChatReply]:
        return self.chat(settings).complete(requests)
