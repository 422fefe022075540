"""The ways in which chat templates take a list of tools, and how models begin a call that their template omits."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from oracle.types.messages import Tool

Turns = list[dict[str, Any]]
Offer = Callable[[Turns, list[Tool]], tuple[Turns, dict[str, Any]]]
"""Takes the turns and the tools, and returns the turns and the variables to give to a template."""


def _as_variable(name: str, turns: Turns, tools: list[Tool]) -> tuple[Turns, dict[str, Any]]:
    return turns, {name: tools}


def _in_system_turn(key: str, turns: Turns, tools: list[Tool]) -> tuple[Turns, dict[str, Any]]:
    system, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
    return [system | {key: json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}, *rest], {}


OFFERS: tuple[Offer, ...] = (
    partial(_as_variable, "tools"),
    partial(_as_variable, "xml_tools"),  # SmolLM3
    partial(_in_system_turn, "tools"),  # Phi-4-mini
    partial(_in_system_turn, "functions"),  # OLMo 3
)

_AFTER_MARK = {
    "<tool_call>": '\n{"name": "',
    "<|tool_call|>": '[{"name": "',
    "<function_calls>": "",
    "<|tool_calls_section_begin|>": "<|tool_call_begin|>functions.",
}


def usual_opening(known_text: str) -> str:
    """Guesses the text before a called tool's name, from a marker in the model's prompt or control tokens."""
    return next((mark + after for mark, after in _AFTER_MARK.items() if mark in known_text), '{"name": "')
