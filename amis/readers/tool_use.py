"""Brings tool definitions into OpenAI's chat shape, whichever provider or protocol wrote them."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from amis.readers.decoding import read_text
from amis.readers.json_syntax import parse_embedded, stream_json
from amis.readers.notices import is_comment
from amis.readers.raw_value import RawValue
from oracle.types.errors import InputError
from oracle.types.messages import Tool

_TOOL: TypeAdapter[dict[str, Any]] = TypeAdapter(Tool)
_LISTS = ("tools", "functions", "result", "functionDeclarations", "function_declarations")
_SCHEMAS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_READ = ("name", "description", *_SCHEMAS)
_NEVER_SHOWN = (
    "type",
    "strict",
    "title",
    "annotations",
    "outputSchema",
    "icons",
    "execution",
    "_meta",
    "cache_control",
)


def read_tools(path: Path) -> tuple[dict[str, Any], ...]:
    """Reads a JSON file of tool definitions."""
    documents = stream_json(read_text(path), str(path))
    if not (tools := tuple(tool for document in documents for tool in read_definitions(document))):
        raise InputError(f"{path}: should hold a JSON list of tools, with at least one in it")
    return tools


def read_definitions(raw: RawValue) -> tuple[dict[str, Any], ...]:
    """Takes one tool or a list, which may stand under a key such as `tools`, or be written as JSON text."""
    if not raw:
        return ()
    if isinstance(raw.value, str) and raw.value.lstrip().startswith(("[", "{")):
        return read_definitions(parse_embedded(raw))
    if isinstance(raw.value, list):
        return tuple(tool for item in raw.elements() for tool in read_definitions(item))
    if lists := [raw[key] for key in _LISTS if raw.has(key)]:
        if raw["nextCursor"]:
            raise raw.error("is one page of a longer list of tools; join the pages, and remove 'nextCursor'")
        return tuple(tool for each in lists for tool in read_definitions(each))
    return (raw.validated(_TOOL, raw.data() if raw.has("function") else _in_chat_shape(raw)),)


def _in_chat_shape(tool: RawValue) -> dict[str, Any]:
    if tool["type"].value not in (None, "function", "custom"):
        raise tool.error("is a tool that a provider runs itself, which amis cannot offer; only functions are supported")
    filled = (key for key, raw in tool.fields().items() if raw and not is_comment(key))
    if unknown := [key for key in filled if key not in (*_READ, *_NEVER_SHOWN)]:
        raise tool[unknown[0]].error("unknown key; a tool has a name, a description and parameters")
    given = {"name": tool.required("name"), "description": tool["description"], "parameters": tool.first(*_SCHEMAS)}
    return {"type": "function", "function": {key: raw.data() for key, raw in given.items() if raw.value is not None}}
