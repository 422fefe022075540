"""Turns a chat, in any of the shapes that tools write, into a case's system prompt, history and prompt."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal

from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.tool_use import pair_results, read_calls
from oracle.types.messages import Message

_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "simulated_assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}
_TURN_KEYS = {"role", "content", "from", "value", "tool_calls", "function_call"}
_NEVER_SENT = {"id", "source", "model", "metadata", "weight", "timestamp", "type"}


def read_prompt(raw: RawValue, options: ReadOptions) -> dict[str, Any]:
    """Returns the fields of a case for a prompt that is either text or a list of turns."""
    return split_turns(read_turns(raw), raw, options) if isinstance(raw.value, list) else {"prompt": raw.text()}


def read_turns(raw: RawValue) -> list[Message]:
    return list(map(_read_whole_turn, raw.elements()))


def _read_whole_turn(turn: RawValue) -> Message:
    calls = read_calls(turn)
    if turn.has("from", "value"):
        message = read_turn(turn["from"], turn["value"])
    else:
        message = read_turn(turn.required("role"), turn["content"] if calls else turn.required("content"))
    if calls and message.role != "assistant":
        raise turn.error(f"a {message.role} turn cannot have tool_calls")
    link = {key: turn[key].text() for key in ("tool_call_id", "name")} if message.role == "tool" else {}
    turn.omit_other_keys({*_TURN_KEYS, *_NEVER_SENT, *link})
    return message.model_copy(update={"tool_calls": calls, **link})


def read_turn(role: RawValue, content: RawValue) -> Message:
    name = role.verbatim().strip().lower()
    if name not in _ROLES:
        raise role.error(f"the role {name[:60]!r} is not supported, only system, user, assistant and tool")
    parts = content.elements() if isinstance(content.value, list) else [content]
    if _ROLES[name] == "tool" and not isinstance(content.value, str | None) and not any(map(_is_part, parts)):
        return Message(role="tool", content=json.dumps(content.data(), ensure_ascii=False))
    return Message(role=_ROLES[name], content="\n".join(map(read_part, parts)))


def _is_part(raw: RawValue) -> bool:
    """Whether the value is a content part of a message, as opposed to data that a tool returned."""
    return raw.has("type") and str(raw["type"].value).endswith(("text", "image", "image_url", "audio", "video"))


def read_part(part: RawValue) -> str:
    if not isinstance(part.value, dict):
        return part.verbatim()
    if not part.has("text") or part["data_path"]:
        raise part.error("only text is supported, not images or audio; put tool calls under 'tool_calls'")
    return part["text"].verbatim()


def split_turns(
    turns: list[Message], raw: RawValue, options: ReadOptions, earlier: Sequence[Message] = ()
) -> dict[str, Any]:
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    rest = turns[len(system) :]
    while rest and rest[-1].role == "assistant":
        reply = rest.pop()
        # An empty assistant turn only marks where the reply goes.
        if (reply.content or reply.tool_calls) and not options.drop_last_reply:
            raise raw.error(
                "ends with an assistant turn (a prefill), which is not supported; "
                "if the chat is a finished one, pass --drop-last-reply"
            )
    if rest and rest[-1].role == "system":
        raise raw.error("should end with a user turn or a tool's result")
    *history, last = pair_results([*earlier, *(rest or [Message(role="user", content="")])], raw)
    return {
        "system": "\n\n".join(system) or None,
        "history": history,
        "prompt": last.content if last.content.strip() or last.role == "tool" else None,  # A tool may return nothing.
        "prompt_role": last.role,
    }
