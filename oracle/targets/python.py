"""A user's own function as a target, so that any app or endpoint can be tested."""

import asyncio
import inspect
import json
import threading
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from oracle.targets.conversation import as_one
from oracle.targets.endpoint.contents import Contents
from oracle.targets.endpoint.requests import hide_secrets, wire_messages, wire_options
from oracle.targets.endpoint.responses import ending_of, most_bytes, transcript_from
from oracle.targets.endpoint.target import TIMED_OUT, EndpointTarget
from oracle.targets.event_loop import new_loop
from oracle.targets.meter import UNMETERED, Account
from oracle.types.errors import InputError, encodable, one_line
from oracle.types.messages import Message
from oracle.types.reasons import Reason
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request, Transcript


class PythonTarget(EndpointTarget):
    """One call at a time unless `concurrency` says more, since the function may not be safe in threads."""

    def __init__(self, settings: ModelSettings, function: object, account: Account = UNMETERED) -> None:
        super().__init__(settings, account)
        try:
            inspect.signature(function).bind([], seed=0, max_tokens=1, temperature=0)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise InputError(f"{settings.model}: should be a function of (messages, **options)") from None
        self._function: Any = function
        self._room = asyncio.Semaphore(settings.requests_in_flight)

    async def _answer(self, request: Request, stop: threading.Event) -> Transcript:
        # A thread cannot be stopped, so a call that the time budget drops keeps its place until it ends or times out.
        self._account.admit()
        self._account.add(0, 0, cost=None)  # amis cannot see what the function spends
        await self._room.acquire()
        call = asyncio.create_task(self._call_in_time(request))
        call.add_done_callback(lambda _: self._room.release())
        return await asyncio.shield(call)

    async def _call_in_time(self, request: Request) -> Transcript:
        try:
            # On a thread even if it is `async`, since one that blocked the loop would stop every deadline.
            async with asyncio.timeout(self._settings.timeout):
                return await asyncio.to_thread(self._call, request)
        except TimeoutError:
            return Transcript.failed(self._too_late, "timed_out")

    def _call(self, request: Request) -> Transcript:
        try:
            options = wire_options(self._settings, request) | {"seed": request.seed}
            options |= {"conversation_id": request.conversation_id} if request.conversation_id else {}
            answer = self._function(wire_messages(request.messages), **options)
            if inspect.iscoroutine(answer):
                with asyncio.Runner(loop_factory=new_loop) as runner:
                    answer = runner.run(answer)
        except BaseException as error:  # no Ctrl-C arrives on this thread, so all of it is the function's own
            reason: Reason = "timed_out" if _was_a_timeout(error) else "undelivered"
            return Transcript.failed(one_line(error, hide_secrets(str(error), self._settings)), reason)
        try:
            return self._read(answer, request)
        except Exception as error:
            return Transcript.failed(one_line(error), "unread")

    def _read(self, answer: Any, request: Request) -> Transcript:
        """A list holds all the messages of a turn: the app's replies, and the results of the calls that it ran."""
        messages = list(map(_as_message, answer if isinstance(answer, list | tuple) else [answer]))
        if None in messages:
            what = f"{type(answer).__name__} that is neither a string, a message nor a list of messages"
            return Transcript.failed(f"it returned a {what}", "unread")
        if messages[: len(request.messages)] == wire_messages(request.messages):  # it gave back the whole conversation
            messages = messages[len(request.messages) :]
        if other := {each.get("role") for each in messages if each} - {None, "assistant", "model", "tool"}:
            return Transcript.failed(f"it returned a turn whose role is {min(map(str, other))[:20]!r}", "unread")
        replies, before = [], tuple[Message, ...]()
        for is_result, group in groupby(filter(None, messages), lambda each: each.get("role") == "tool"):
            if is_result:
                before = tuple(Message(role="tool", content=_result_text(each["content"])) for each in group)
            else:
                replies.append((self._read_reply(list(group), request), before))
                before = ()
        if before or not replies:
            replies.append((self._read_reply([], request), before))
        if not (replies[1:] or replies[0][1]):
            return replies[0][0]
        joined = as_one(replies, None)
        broken = next((each for each, _ in replies if not each.is_whole), joined)
        return joined.model_copy(update={"ending": broken.ending})

    def _read_reply(self, messages: list[Mapping[str, Any]], request: Request) -> Transcript:
        settings, contents, message = self._settings, Contents.of(messages), messages[-1] if messages else {}
        size = len(encodable("".join([contents.text, contents.thinking, *contents.written_calls])).encode())
        if size > (limit := most_bytes(settings)):
            return Transcript.failed(f"its reply was longer than the limit of {limit:,} bytes", "too_large")
        # The app may have passed our default limit on to its model. No token is shorter than a byte.
        may_be_cut = settings.max_new_tokens is None and size >= settings.length_limit
        ending = ending_of(message) or ("length" if may_be_cut and request.verbatim else "stop")
        # Whatever an app returns as its content, its user sees.
        return transcript_from(contents, [ending], settings, not request.verbatim, message.get("id"))


def _as_message(answer: Any) -> Mapping[str, Any] | None:
    message = answer.model_dump() if hasattr(answer, "model_dump") else answer
    message = {"content": message} if isinstance(message, str) else message
    if not (isinstance(message, Mapping) and message.keys() & {"content", "tool_calls"}):
        return None
    # LangChain's messages have a type in place of a role. A result that passed for a reply would be judged as one.
    roles = {"ai": "assistant", "human": "user", "system": "system", "tool": "tool"}
    return {"role": roles[message["type"]], **message} if message.get("type") in roles else message


def _result_text(content: Any) -> str:
    return encodable(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str))


def _was_a_timeout(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, says that the app gave up on a reply."""
    seen = set()
    while error is not None and error not in seen:
        if TIMED_OUT.search(one_line(error)):
            return True
        seen.add(error)
        error = error.__cause__ or error.__context__
    return False
