"""Brings turns into OpenAI's chat shape, whichever provider, library or data set wrote them.

Every shape has a role and some parts, and each part is text, a call, a tool's result or reasoning.
"""

import json
from typing import Literal

from pydantic import TypeAdapter

from amis.readers.json_syntax import parse_embedded
from amis.readers.raw_value import RawValue
from oracle.types.messages import Message, ToolCall

_CALL = TypeAdapter(ToolCall)
_CALLS = ("function_call", "functionCall", "tool_use", "toolUse", "tool_call", "tool-call")
_RESULTS = (
    *("function_call_output", "function_response", "functionResponse"),
    *("tool_result", "toolResult", "tool-result", "tool_call_response"),
)
_REASONING = ("reasoning", "thinking", "redacted_thinking")
_ROLE_NAMES: dict[Literal["system", "user", "assistant", "tool"], tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "simulated_assistant", "gpt", "ai", "model", *_CALLS, *_REASONING),
    "tool": ("tool", "function", "ipython", "observation", *_RESULTS),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}

_CONTENT = ("content", "value", "parts")
_OUTPUT = (*_CONTENT, "output", "response", "result")
_ARGUMENTS = ("arguments", "input", "args")
_NAME = ("name", "toolName")
_CALL_ID = ("tool_call_id", "call_id", "tool_use_id", "toolUseId", "toolCallId")
_NEVER_SENT = (
    *("role", "from", "type", "id", "index", "source", "model", "status", "weight", "timestamp", "view"),
    *("metadata", "response_metadata", "usage_metadata", "cache_control", "annotations"),
)


def is_turn(raw: RawValue) -> bool:
    return isinstance(raw.value, dict) and any(_unwrapped(raw).has(key) for key in _CONTENT) and _name(raw) in _ROLES


def read_turns(raw: RawValue) -> list[Message]:
    turns: list[Message] = []
    for item in raw.elements():
        if isinstance(item.value, list):
            turns += read_turns(_spelled_out(item))
        elif _name(item) in _CALLS and turns and turns[-1].role == "assistant":
            # Here each call is an item of its own, though it belongs to the reply before it.
            [calling] = _read_turn(item)
            turns[-1] = turns[-1].model_copy(update={"tool_calls": turns[-1].tool_calls + calling.tool_calls})
        else:
            turns += _read_turn(item)
    return turns


def read_content(content: RawValue) -> str:
    """Returns the text of a content that may be given in parts."""
    parts = content.elements() if isinstance(content.value, list) else [content]
    return "\n".join(map(_read_text, parts))


def _read_text(part: RawValue) -> str:
    if not isinstance(part.value, dict):
        return part.verbatim()
    if part.has("parts") or (part["type"].value == "text" and part.has("content")):
        return read_content(part.first(*_CONTENT))
    if not (part.has("text") or part.has("refusal")) or part["data_path"]:
        raise part.error("only text is supported, not images, audio or files")
    return part.first("text", "refusal").verbatim()


def _spelled_out(items: RawValue) -> RawValue:
    """Two texts are a role and its content, or as in Alpaca's history a question and its answer."""
    match items.value:
        case [str(role), str(content)] if role in _ROLES:
            return items.holding([{"role": role, "content": content}])
        case [str(question), str(answer)]:
            return items.holding([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    return items


def _unwrapped(turn: RawValue) -> RawValue:
    """LangChain and some traces keep a turn's fields one level down."""
    return next((turn[key] for key in ("kwargs", "data", "message") if turn[key].has("content")), turn)


def _name(turn: RawValue) -> str:
    role = _unwrapped(turn).first("role", "from", "type") or turn["type"]
    return str(role.value or "").strip().lower()


def _read_turn(item: RawValue) -> list[Message]:
    """One turn may give several, since each result of a tool is a turn of its own."""
    name, turn = _name(item), _unwrapped(item)
    if name not in _ROLES:
        role = turn["role"] or turn["from"] or turn["type"] or turn.required("role")
        raise role.error(f"the role {name[:60]!r} is not supported, only system, user, assistant and tool")
    content = turn.first(*_CONTENT)
    calls = [*turn["tool_calls"].elements(), *turn["function_call"].one_or_more()]
    if not turn.first("role", "from") and name in (*_CALLS, *_RESULTS, *_REASONING):
        parts = [turn]
    elif _ROLES[name] == "tool" and not any(_part(each, _RESULTS) for each in content.one_or_more()):
        return [_read_result(turn, turn.first(*_CALL_ID))]
    else:
        turn.omit_other_keys((*_NEVER_SENT, *_CONTENT, "tool_calls", "function_call"))
        if not calls and not any(map(turn.has, _CONTENT)):
            turn.required("content")
        parts = content.one_or_more() if isinstance(content.value, list) else [content]
        if name in _CALLS:  # ShareGPT writes the calls as JSON in place of the text.
            calls, parts = parse_embedded(content).one_or_more(), []
    return _from_parts(turn, _ROLES[name], parts, calls)


def _from_parts(turn: RawValue, role: str, parts: list[RawValue], calls: list[RawValue]) -> list[Message]:
    texts, results = [], []
    for part in parts:
        if call := _part(part, _CALLS):
            calls.append(call)
        elif result := _part(part, _RESULTS):
            results.append(_read_result(result, result.first(*_CALL_ID, "id")))
        elif _part(part, _REASONING) or (part.has("thought") and part["thought"].truth()):
            part.omit("ignoring the reasoning in an earlier reply")
        else:
            texts.append(_read_text(part))
    if calls and role != "assistant":
        raise turn.error(f"a {role} turn cannot have tool_calls")
    if parts and not texts and not calls:
        return results
    fields = {"role": role, "content": "\n".join(texts), "tool_calls": tuple(map(_read_call, calls))}
    return [*results, Message.model_validate(fields)]


def _part(part: RawValue, kinds: tuple[str, ...]) -> RawValue | None:
    """Returns the part if it is of one of these kinds. A kind is either its `type`, or the key that holds it."""
    if part.has("type") and part["type"].value in kinds:
        return part
    return next((part[kind] for kind in kinds if part.has(kind) and part[kind]), None)


def _read_call(call: RawValue) -> ToolCall:
    if call["type"].value not in (None, "function", *_CALLS):
        raise call["type"].error("only calls of functions are supported")
    function = call["function"] if isinstance(call["function"].value, dict) else call
    for keys in (call, function):
        keys.omit_other_keys((*_NEVER_SENT, *_CALL_ID, *_NAME, *_ARGUMENTS, "function"))
    name, arguments = function.first(*_NAME, "function") or function.required("name"), function.first(*_ARGUMENTS)
    given = {"name": name.text(), "arguments": arguments.data() if arguments else {}}
    return call.validated(_CALL, {"id": call.first(*_CALL_ID, "id").text(), "function": given})


def _read_result(result: RawValue, call_id: RawValue) -> Message:
    result.omit_other_keys((*_NEVER_SENT, *_CALL_ID, *_NAME, *_OUTPUT))
    output = result.first(*_OUTPUT) if any(map(result.has, _OUTPUT)) else result.required("content")
    in_parts = isinstance(output.value, str | None) or any(map(_is_content_part, output.one_or_more()))
    text = read_content(output) if in_parts else json.dumps(output.data(), ensure_ascii=False)
    return Message(role="tool", content=text, tool_call_id=call_id.text(), name=result.first(*_NAME).text())


def _is_content_part(raw: RawValue) -> bool:
    """Tells a part of a message from data that a tool returned."""
    return raw.has("type") and str(raw["type"].value).endswith(("text", "image", "image_url", "audio", "video"))
