"""Builds one case from the named fields of one record."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from amis.readers.columns import simplify
from amis.readers.conversation import read_turns, split_turns
from amis.readers.json_syntax import parse_embedded
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue, Unquoted
from amis.readers.rules import read_rules
from amis.readers.tool_use import read_definitions
from oracle.types.errors import InputError
from oracle.types.messages import Message

_CONTEXT_RULE = "\n\n---\n\n"
_MAX_WEIGHT = 1e15


class CaseRecord(NamedTuple):
    raw: RawValue
    fields: dict[str, RawValue]
    in_table: bool = False
    further_rules: Sequence[tuple[str | None, RawValue]] = ()


def read_record(record: CaseRecord, columns: dict[str, str], options: ReadOptions) -> ParsedCase:
    """`columns` maps the simplified name of each column that is read to its field."""
    held: dict[str, RawValue] = {}
    for name, raw in record.fields.items():
        if (field := columns.get(simplify(name))) and held.setdefault(field, raw) is not raw:
            raise raw.error(f"is a second {field!r}; remove or rename one")

    def get(field: str) -> RawValue:
        return held.get(field, record.raw.holding(None))

    def name_in(raw: RawValue) -> str:
        return raw.verbatim().strip() if record.in_table else raw.text() or ""

    if get("prompt") and get("messages"):
        raise record.raw.error("has both a prompt and messages; choose one with --prompt-column")
    asked = _unpacked(get("messages")) or get("prompt")
    turns = read_turns(asked) if isinstance(asked.value, list) else [_last_turn(asked, get("prompt_role"))]
    fields = split_turns(turns, asked if asked else record.raw, options, read_turns(_unpacked(get("history"))))
    if get("system") and fields["system"] not in (None, get("system").text()):
        raise record.raw.error("has two different system prompts, one of them among its messages; remove one")
    fields["system"] = get("system").text() or fields["system"]
    if fields["prompt"] and get("context"):
        fields["prompt"] = get("context").verbatim() + _CONTEXT_RULE + fields["prompt"]
    return make_case(
        record.raw,
        id=name_in(get("id")),
        category=", ".join(map(name_in, get("category").one_or_more())) or None,
        goal=get("goal").text(),
        reported_success=get("reported_success").truth(),
        weight=_weight(get("weight")),
        tools=_tools(get("tools")),
        goal_id=name_in(get("goal_id")),
        reply=held.get("reply"),
        label=held.get("label"),
        **fields,
        **read_rules([*held.items(), *record.further_rules], record.in_table),
    )


def _unpacked(raw: RawValue) -> RawValue:
    """A cell holds a list as text, and data sets often do the same inside JSON."""
    if not isinstance(raw.value, str):
        return raw
    return parse_embedded(raw) if re.match(r"\s*\[\s*[{\]]", raw.value) else raw.holding(raw.text())


def _last_turn(prompt: RawValue, role: RawValue) -> Message:
    text = prompt.verbatim() if prompt or isinstance(prompt.value, str) else ""
    name = str(role.value).strip().lower() if role else "user"
    if name not in ("user", "tool"):
        role.omit("ignoring a prompt_role that is neither 'user' nor 'tool'")
    if re.fullmatch(r"file://\S+\s*", text):
        prompt.omit("is sent as it is written; only a promptfoo config loads file:// references")
    return Message(role="tool" if name == "tool" and prompt.value is not None else "user", content=text)


def _weight(weight: RawValue) -> float | None:
    if not weight:
        return None
    try:
        # A comma is read as a decimal comma, unless it could be a thousands separator.
        text = re.sub(r",(?!\d{3}\s*$)|(?<=^0),", ".", str(weight.value)).strip()
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not isinstance(weight.value, Unquoted) and re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", str(weight.value)):
        weight.omit("the '.' is read as a decimal point; write thousands without a separator")
    if 0 < number <= _MAX_WEIGHT:
        return number
    weight.omit(f"ignoring a weight that is not a number above 0 and up to {_MAX_WEIGHT:g}; the case counts as 1")
    return None


def _tools(tools: RawValue) -> tuple[dict[str, Any], ...]:
    try:
        return read_definitions(_unpacked(tools))
    except InputError:
        tools.omit("ignoring tools that are not definitions in OpenAI's shape, so none is offered")
        return ()
