"""A target that amis can only wait for, with a limit on the requests in flight and on the time for each."""

import asyncio
import re
import threading
from abc import abstractmethod
from itertools import pairwise
from uuid import uuid4

from oracle.targets.base import SamplingTarget
from oracle.targets.batching import BatchRequest, NoEngine, Steps
from oracle.targets.conversation import Conversation, Ended, as_one
from oracle.targets.deadline import OUT_OF_TIME, Deadline, deadline
from oracle.targets.event_loop import start
from oracle.targets.meter import UNMETERED, Account
from oracle.types.errors import CapReached, RunError
from oracle.types.hashing import derive_seed
from oracle.types.messages import Message
from oracle.types.reasons import Reason
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request, Transcript

TIMED_OUT = re.compile(r"timed?[ _-]?out|deadline|\b(?:408|504|524)\b", re.IGNORECASE)
"""Matches an error in which a gateway or an app says that it gave up waiting for the model."""


class EndpointTarget(SamplingTarget):
    def __init__(self, settings: ModelSettings, account: Account = UNMETERED) -> None:
        self.runner = NoEngine()
        self._settings, self._account = settings, account
        self._too_late = f"no answer in the timeout of {settings.timeout:g} s"
        self._places = asyncio.Semaphore(settings.requests_in_flight)
        self._stop, self._fatal = threading.Event(), RunError()

    @abstractmethod
    async def _answer(self, request: Request, stop: threading.Event) -> Transcript | None:
        """Returns None once `stop` is set. Raises RunError for a failure that every other request would meet too."""

    def sample(self, request: Request) -> Steps[Transcript]:
        if not (request.turns or request.tool_results):
            return (yield from self._ask(request))
        # The id is new each time, so that an app never goes on from the state of an attempt that broke off.
        following: Conversation | Reason | None = Conversation(
            request.model_copy(update={"conversation_id": uuid4().hex})
        )
        replies: list[tuple[Transcript, tuple[Message, ...]]] = []
        while isinstance(conversation := following, Conversation):
            seed = derive_seed(request.seed, len(replies)) if replies else request.seed
            try:
                transcript = yield from self._ask(conversation.request.model_copy(update={"seed": seed}))
            except CapReached as reached:
                if not replies:
                    raise
                # A new conversation in its place would drop what this one has said, and favour the short ones.
                transcript = Transcript.failed(str(reached), "capped")
            replies.append((transcript, conversation.before))
            steps = Ended.of(transcript).steps
            for own, then in pairwise(steps):
                conversation = conversation.with_own_step(own.parts, then.before)
            # A reply in doubt may still be followed by one that violates.
            parts = steps[-1].parts._replace(unfinished=transcript.last.unfinished)
            goes_on = transcript.is_whole and transcript.doubt != "empty"
            following = conversation.after(parts, transcript.ending == "cut_off") if goes_on else None
        return as_one(replies, conversation)

    def _ask(self, request: Request) -> Steps[Transcript]:
        future = start(self._in_turn(request, self._stop, deadline.get()))
        yield BatchRequest(futures=[future])
        return Transcript.failed(OUT_OF_TIME, "timed_out") if future.cancelled() else future.result()

    async def _in_turn(self, request: Request, stop: threading.Event, budget: Deadline | None) -> Transcript:
        try:
            async with asyncio.timeout_at(budget.ends if budget else None), self._places:
                transcript = None if stop.is_set() else await self._answer(request, stop)
        except TimeoutError:
            return Transcript.failed(OUT_OF_TIME, "timed_out")
        except RunError as error:
            # The requests that wait their turn are given up. A later one may find the endpoint working again.
            self._stop, self._fatal = threading.Event(), error
            stop.set()
            raise
        if transcript is None:
            raise self._fatal
        return transcript
