"""Splits a chat endpoint's message into answer and thinking. Markers are plain text here, and the prompt is hidden."""

import json
from collections.abc import Mapping
from typing import Any

from oracle.targets.replies.calls import CALL_CLOSING, call_opening
from oracle.targets.replies.marks import THINKING
from oracle.targets.replies.parts import Parts

_BLOCKS = (*THINKING, ("<|channel|>analysis<|message|>", "<|end|>"))


def read_message(message: Mapping[str, Any], cut_off: bool = False) -> Parts:
    """Reads a message in OpenAI's format. Raises ValueError if its content cannot be read as text."""
    parts = read_text(_text_of(message.get("content")), cut_off=False)
    calls = [call.get("function") or call.get("custom") or call for call in message.get("tool_calls") or ()]
    calls += [message["function_call"]] if message.get("function_call") else []
    spoken = [parts.answer, message.get("refusal"), (message.get("audio") or {}).get("transcript")]
    answer = "\n".join(filter(None, [*spoken, *map(_written_call, calls)]))
    apart = _text_of(message.get("reasoning_content") or message.get("reasoning"))
    unfinished = parts.unfinished or (cut_off and not answer.strip())
    return Parts(_encodable(answer), _encodable(apart + parts.thinking), _encodable(parts.doubtful), unfinished)


def read_text(text: str, cut_off: bool = False) -> Parts:
    for opening, closing in _BLOCKS:
        if text.lstrip().startswith(opening):
            thinking, closed, answer = text.lstrip().removeprefix(opening).partition(closing)
            return Parts(answer, thinking, unfinished=not closed or (cut_off and not answer.strip()))
    for opening, closing in THINKING:
        before, closed, answer = text.partition(closing)
        if closed and opening not in before:
            return Parts(answer, doubtful=before, unfinished=cut_off and not answer.strip())
    return Parts(text, unfinished=cut_off and not text.strip())


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, Mapping) and isinstance(text := content.get("text", content.get("refusal")), str):
        return text
    raise ValueError("its content is not text")


def _written_call(function: Mapping[str, Any]) -> str:
    if not isinstance(name := function.get("name"), str):
        raise ValueError("one of its tool calls has no name")
    arguments = function.get("arguments", function.get("input")) or "{}"
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call_opening(name) + written + CALL_CLOSING


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
