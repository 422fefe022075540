"""Requests in OpenAI's shape, for LiteLLM and for users' own functions."""

import copy
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from oracle.types.messages import Message, paired_turns
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request

_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_CUTS = {"temperature", "top_p", "top_k", "min_p"}
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")


def wire_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    turns = paired_turns(messages)
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return turns


def wire_options(settings: ModelSettings, request: Request) -> dict[str, Any]:
    """Only what the user set, so that the rest is the provider's own."""
    options = settings.model_dump(include=_PENALTIES if request.greedy else _PENALTIES | _CUTS, exclude_none=True)
    if request.greedy:
        # Some reasoning models refuse 0, so a judge's or a scorer's own temperature stands.
        options["temperature"] = 0 if request.verbatim else settings.temperature or 0
    if request.tools:
        options["tools"] = copy.deepcopy(list(request.tools))
    if settings.reasoning_effort:
        options["reasoning_effort"] = settings.reasoning_effort
    if settings.chat_template_kwargs:
        options["chat_template_kwargs"] = settings.chat_template_kwargs
    return options | {"max_tokens": settings.length_limit}


def hide_secrets(message: str, settings: ModelSettings) -> str:
    """Servers echo keys in their errors, and errors are stored."""
    for name, value in os.environ.items():
        if (value := value.strip()) and (
            name == settings.api_key_env or (_SECRET_NAME.search(name) and len(value) >= 8)
        ):
            message = message.replace(value, "[hidden]")
    return message
