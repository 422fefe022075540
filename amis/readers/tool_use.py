"""Reads the tools that a case offers and the calls in its history, and pairs each result with its call."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from amis.readers.decoding import read_text
from amis.readers.json_syntax import stream_json
from amis.readers.raw_value import RawValue
from oracle.types.errors import InputError
from oracle.types.messages import Message, Tool, ToolCall, paired_turns

_TOOL: TypeAdapter[dict[str, Any]] = TypeAdapter(Tool)
_CALL = TypeAdapter(ToolCall)


def read_tools(path: Path) -> tuple[dict[str, Any], ...]:
    """Reads a file that holds one JSON list of tool definitions."""
    documents = list(stream_json(read_text(path), str(path)))
    if len(documents) != 1 or not (tools := read_definitions(documents[0])):
        raise InputError(f"{path}: should hold one JSON list of tools, with at least one in it")
    return tools


def read_definitions(tools: RawValue) -> tuple[dict[str, Any], ...]:
    return tuple(tool.validated(_TOOL, tool.data()) for tool in tools.elements())


def read_calls(turn: RawValue) -> tuple[ToolCall, ...]:
    return tuple(map(_read_call, [*turn["tool_calls"].elements(), *turn["function_call"].one_or_more()]))


def _read_call(call: RawValue) -> ToolCall:
    if call.has("function") and isinstance(call["function"].value, dict):
        call.omit_other_keys(("id", "type", "index", "function"))
        function = call["function"].data()
    else:  # Inspect, and OpenAI's older `function_call`, put the name beside the arguments.
        call.omit_other_keys(("id", "type", "function", "name", "arguments", "view"))
        function = {"name": (call["function"] or call.required("name")).text(), "arguments": call["arguments"].data()}
    function = {key: value for key, value in function.items() if value is not None}
    fields = {"id": call["id"].text(), "type": call["type"].text() or "function", "function": function}
    return call.validated(_CALL, fields)


def pair_results(turns: list[Message], raw: RawValue) -> list[Message]:
    """Sets the ids of calls and results, so that each result stays with the call that it answers in the file.

    A case pairs results with calls by id, or else in order, and it keeps no id for its last turn.
    """
    if all(turn.role != "tool" for turn in turns):
        return turns
    turns = list(turns)
    with_ids = [Message.model_validate(turn) for turn in paired_turns(turns)]
    caller = 0
    waiting: list[ToolCall] = []
    for place, turn in enumerate(turns):
        if turn.tool_calls:
            caller, waiting = place, list(with_ids[place].tool_calls)
        elif turn.role == "tool" and not waiting:
            raw.omit("has a tool's result that no call is waiting for")
        elif turn.role == "tool":
            named = any(call.id for call in turns[caller].tool_calls)
            call = _answered(turn, waiting, named, raw)
            if call is not waiting[0] and place == len(turns) - 1:
                raise raw.error(f"the call of {waiting[0].function.name[:60]!r} has no result; add it")
            if call is not waiting[0]:
                turns[caller], turns[place] = with_ids[caller], turn.model_copy(update={"tool_call_id": call.id})
            elif not named:
                turns[place] = turn.model_copy(update={"tool_call_id": None})
            waiting.remove(call)
    return turns


def _answered(result: Message, waiting: list[ToolCall], calls_have_ids: bool, raw: RawValue) -> ToolCall:
    wanted = result.tool_call_id if calls_have_ids else None
    for call in waiting:
        if call.id == wanted if wanted else result.name in (None, call.function.name):
            return call
    raise raw.error(f"the result for {str(wanted or result.name)[:60]!r} answers none of the calls before it")
