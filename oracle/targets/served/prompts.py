"""Checks that a server builds the same prompt from a conversation as amis does."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any

from oracle.targets.engine.base import Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.types.errors import short
from oracle.types.messages import Message, Tool

_TOKENS_SHOWN = 6


def prompt_difference(
    codec: TemplatedCodec, ask: Callable[[dict[str, Any]], Tokens], messages: Sequence[Message], tools: Sequence[Tool]
) -> str | None:
    """Returns how the prompts differ, or None. `ask` takes a chat request, and returns the server's prompt for it."""
    turns, variables = codec.template_inputs(messages, tools)
    offered = {"tools": variables.pop("tools")} if "tools" in variables else {}
    theirs = ask({"messages": turns, **offered, "chat_template_kwargs": {**codec.variables, **variables}})
    # A template may print the date, and the server may be in another time zone.
    for days in (-1, 1, 0):
        on_that_day = codec.with_template_options(codec.variables, datetime.now() + timedelta(days))
        if (ours := on_that_day.encode_chat(messages, tools)) == theirs:
            return None
    return token_difference(codec, ours, theirs)


def token_difference(codec: TemplatedCodec, ours: Tokens, theirs: Tokens) -> str:
    """Quotes both prompts from the first token at which they differ."""
    start = sum(takewhile(bool, map(int.__eq__, ours, theirs)))

    def quoted(tokens: Tokens) -> str:
        known = [token for token in tokens[start : start + _TOKENS_SHOWN] if 0 <= token < codec.vocabulary_size]
        return short(repr("".join(codec.marks.controls.get(token) or codec.piece(token) for token in known)))

    return f"from token {start} it has {quoted(theirs)} where amis has {quoted(ours)}"
