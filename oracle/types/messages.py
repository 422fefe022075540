"""The turns of a conversation and the tools that it offers, in OpenAI's shape."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from oracle.types.base import Frozen, Sparse


class Function(Frozen):
    name: str = Field(min_length=1)
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _accept_json_text(cls, value: Any) -> Any:
        try:
            return json.loads(value or "{}") if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON: {error}") from None


class ToolCall(Sparse):
    """A call that the model made earlier in the conversation."""

    rare = ("id",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Sparse):
    rare = ("tool_calls", "tool_call_id", "name")

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, value: Any) -> Any:
        only_calls = isinstance(value, dict) and value.get("tool_calls") and value.get("content") is None
        return value | {"content": ""} if only_calls else value

    @model_validator(mode="after")
    def _only_the_model_calls(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} turn cannot have tool_calls")
        return self


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('should be {"type": "function", "function": {"name": …, "parameters": …}}')
    if not isinstance(name := function.get("name"), str) or not name.strip():
        raise ValueError("its function needs a name")
    schema = function.get("parameters") or {}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} should be the JSON schema of an object")
    for key, kind, wanted in (("properties", dict, "a mapping"), ("required", list, "a list")):
        if not isinstance(schema.get(key, kind()), kind):
            raise ValueError(f"parameters.{key} of {name} should be {wanted}")
    return tool


Tool = Annotated[dict[str, Any], AfterValidator(_check_tool)]
"""Kept as it was written, since a chat template prints it key by key."""


def _as_results(value: Any) -> Any:
    results = value if isinstance(value, list | tuple) else [value]
    if not results:
        raise ValueError("needs at least one result; write [[]] for a result that is an empty list")
    return [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str) for each in results]


def _check_turn(text: str) -> str:
    if not text.strip():
        raise ValueError("a turn should be the text that the user sends, and this one is blank")
    return text


Turns = Annotated[
    tuple[Annotated[str, AfterValidator(_check_turn)], ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]
ToolResults = dict[str, Annotated[tuple[str, ...], BeforeValidator(_as_results)]]
"""Each tool's results are used in order, and the last one repeats."""


def paired_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """As plain data, where every call has an id and every tool's result names its call; results answer in order."""
    turns, unanswered = [turn.model_dump(mode="json") for turn in messages], []
    for place, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            # Mistral's templates take only ids of nine letters and digits.
            unanswered = [call.setdefault("id", f"c{place:05}{number:03}") for number, call in enumerate(calls)]
        elif turn["role"] == "tool" and unanswered and turn.setdefault("tool_call_id", unanswered[0]) in unanswered:
            unanswered.remove(turn["tool_call_id"])
    return turns


def describe_turn(turn: Message) -> str:
    calls = [f"{c.function.name}({json.dumps(c.function.arguments, ensure_ascii=False)})" for c in turn.tool_calls]
    return " ".join(filter(None, [turn.content, *calls]))
