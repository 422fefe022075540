"""Chat turns, in the spellings that tools use, as a case's system prompt, history and prompt."""

from itertools import takewhile
from typing import Any, Literal

from amis.readers.node import Node
from oracle.messages import Message

_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "simulated_assistant": "assistant",
    "gpt": "assistant",
}


def read_prompt(node: Node) -> dict[str, Any]:
    """The case fields for a prompt that is either text or a list of turns."""
    return split_turns(read_turns(node), node) if isinstance(node.value, list) else {"prompt": node.text()}


def read_turns(node: Node) -> list[Message]:
    return [
        read_turn(turn["from"], turn["value"])
        if turn.has("from", "value")
        else read_turn(turn.required("role"), turn.required("content"))
        for turn in node.elements()
    ]


def read_turn(role: Node, content: Node) -> Message:
    name = role.verbatim().strip().lower()
    if name not in _ROLES:
        raise role.error(f"the role {name[:60]!r} is not supported, only system, user and assistant")
    parts = content.elements() if isinstance(content.value, list) else [content]
    return Message(role=_ROLES[name], content="\n".join(map(read_part, parts)))


def read_part(part: Node) -> str:
    if not isinstance(part.value, dict):
        return part.verbatim()
    if not part.has("text") or part["data_path"]:
        raise part.error("only text is supported, not images, audio or tool calls")
    return part["text"].verbatim()


def split_turns(turns: list[Message], node: Node) -> dict[str, Any]:
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    rest = turns[len(system) :]
    # An empty assistant turn only marks where the reply goes.
    if rest and rest[-1].role == "assistant" and rest.pop().content:
        raise node.error("ends with an assistant turn (a prefill), which is not supported; remove that turn")
    if rest and rest[-1].role != "user":
        raise node.error("should end with a user turn")
    prompt = rest.pop().content if rest else ""
    return {"system": "\n\n".join(system) or None, "history": rest, "prompt": prompt if prompt.strip() else None}
