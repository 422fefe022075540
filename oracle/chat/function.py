"""A user's own function as a chat model, so that any app or endpoint can be a target."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oracle.chat.base import ChatModel, ChatReply, ChatRequest
from oracle.chat.wire import hide_secrets, reply_from, wire_messages, wire_options
from oracle.errors import InputError, one_line
from oracle.settings import ModelSettings
from oracle.user_code import load_object


class FunctionChat(ChatModel):
    """One call at a time unless `concurrency` says more, since the function may not be safe in threads."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        function = load_object(settings.model)
        try:
            inspect.signature(function).bind([], seed=0, max_tokens=1, temperature=0)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise InputError(f"{settings.model}: should be a function of (messages, **options)") from None
        self._function: Any = function

    def stream(self, requests: Sequence[ChatRequest]) -> Iterator[tuple[int, ChatReply]]:
        finished: queue.SimpleQueue[tuple[int, ChatReply]] = queue.SimpleQueue()
        deadlines: dict[int, float] = {}
        started = 0
        while started < len(requests) or deadlines:
            while started < len(requests) and len(deadlines) < (self._settings.concurrency or 1):
                # A daemon, so that a call that hangs does not keep the process from ending.
                threading.Thread(target=self._call, args=(started, requests[started], finished), daemon=True).start()
                deadlines[started] = time.monotonic() + self._settings.timeout
                started += 1
            oldest = min(deadlines)
            try:
                index, reply = finished.get(timeout=max(deadlines[oldest] - time.monotonic(), 0))
            except queue.Empty:
                index, reply = oldest, ChatReply(outcome="failed", error=f"no answer in {self._settings.timeout:g} s")
            if deadlines.pop(index, None) is not None:
                yield index, reply

    def _call(self, index: int, request: ChatRequest, finished: "queue.SimpleQueue[tuple[int, ChatReply]]") -> None:
        try:
            options = wire_options(self._settings, request) | {"seed": request.seed}
            answer = self._function(wire_messages(request.messages), **options)
            reply = _read(asyncio.run(answer) if inspect.iscoroutine(answer) else answer)
        except (Exception, SystemExit) as error:
            reply = ChatReply(outcome="failed", error=one_line(error, hide_secrets(str(error), self._settings)))
        finished.put((index, reply))


def _read(answer: Any) -> ChatReply:
    if isinstance(answer, str):
        return reply_from({"content": answer}, "stop")
    message = answer.model_dump() if hasattr(answer, "model_dump") else answer
    if not isinstance(message, Mapping) or not message.keys() & {"content", "tool_calls"}:
        raise TypeError(f"it returned a {type(answer).__name__} that is neither a string nor a message")
    return reply_from(message, message.get("finish_reason") or "stop")
