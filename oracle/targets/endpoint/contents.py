"""Collects the text, thinking and tool calls from a provider's response or an app's message, whatever its format.

The formats of OpenAI, Anthropic, Gemini, Bedrock, Mistral, Cohere and Ollama differ mostly in how they nest the same
few keys, so one walk reads them all.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oracle.targets.replies.calls import CALL_CLOSING, call_opening

_TEXT_KEYS = {"content", "parts", "text", "refusal", "message", "delta", "response", "audio", "transcript", "summary"}
_THINKING_KEYS = {"thinking", "reasoning", "reasoning_content", "reasoningContent", "reasoningText", "tool_plan"}
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_CALL_KEYS = {"tool_calls", "function_call", "functionCall", "toolUse"}
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")
_KNOWN_KEYS = _TEXT_KEYS | _THINKING_KEYS | _CALL_KEYS | {"thoughtSignature"}


@dataclass
class Contents:
    text: str = ""
    thoughts: list[str] = field(default_factory=list)
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Each call's name, and its arguments as text."""
    unread: str = ""
    """Describes a part that is none of those, if there is one."""

    @classmethod
    def of(cls, messages: Any) -> "Contents":
        contents = cls()
        contents.text = contents._text_of(messages, "\n")
        return contents

    @property
    def thinking(self) -> str:
        return "\n".join(dict.fromkeys(self.thoughts))  # some servers give it under two keys

    @property
    def written_calls(self) -> list[str]:
        return [call_opening(name) + arguments + CALL_CLOSING for name, arguments in self.calls]

    def _text_of(self, node: Any, between: str = "") -> str:
        if node is None or isinstance(node, str):
            return node or ""
        if isinstance(node, list | tuple):
            return between.join(filter(None, map(self._text_of, node)))
        if not isinstance(node, Mapping):
            self.unread = "content that is not text"
        elif node.get("type") in _CALL_TYPES:
            self._add_calls(node)
        elif node.get("type") in _THINKING_TYPES or node.get("thought") is True:
            self.thoughts.append(self._fields_of(node))
        elif node.keys() & _KNOWN_KEYS or node.keys() <= {"role"}:
            return self._fields_of(node)
        else:
            self.unread = "a part that is not text, thinking or a tool call"
        return ""

    def _fields_of(self, node: Mapping[str, Any]) -> str:
        texts = []
        for key, value in node.items():
            if key in _TEXT_KEYS:
                texts.append(self._text_of(value))
            elif key in _THINKING_KEYS and value:
                self.thoughts.append(self._fields_of(value) if isinstance(value, Mapping) else self._text_of(value))
            elif key in _CALL_KEYS and value:
                self._add_calls(value)
        return "\n".join(filter(None, texts))

    def _add_calls(self, calls: Any) -> None:
        for call in calls if isinstance(calls, list | tuple) else [calls]:
            function = (call.get("function") or call.get("custom") or call) if isinstance(call, Mapping) else None
            if not isinstance(function, Mapping) or not (isinstance(name := function.get("name"), str) and name):
                self.unread = "a tool call with no name"
                continue
            keys = ("arguments", "input", "args", "parameters")
            given = next((function[key] for key in keys if function.get(key)), "{}")
            written = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
            self.calls.append((name, written))
