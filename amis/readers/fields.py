"""Builds one case from the named fields of one record."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from amis.readers.columns import simplify
from amis.readers.conversation import join_system, split_turns
from amis.readers.json_syntax import parse_embedded
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import Formatted, RawValue, Unquoted
from amis.readers.rules import read_rules
from amis.readers.script import read_tool_results, read_user_turns
from amis.readers.tool_use import read_definitions
from amis.readers.turns import read_content, read_turns
from oracle.types.errors import InputError
from oracle.types.messages import Message
from oracle.types.rules import RULE_FIELDS

_CONTEXT_RULE = "\n\n---\n\n"
_PARTS = re.compile(r"""\s*(\[\s*\{\s*["'](type|text)|\{\s*["']parts)["']""")
_MAX_WEIGHT = 1e15


class CaseRecord(NamedTuple):
    raw: RawValue
    fields: dict[str, RawValue]
    in_table: bool = False
    further_rules: Sequence[tuple[str | None, RawValue]] = ()


def read_record(record: CaseRecord, columns: dict[str, str], options: ReadOptions) -> ParsedCase:
    """`columns` maps the simplified name of each column that is read to its field."""
    named = [(field, raw) for name, raw in record.fields.items() if (field := columns.get(simplify(name)))]
    held: dict[str, RawValue] = {}
    for field, raw in named:
        if not held.get(field):
            held[field] = raw
        elif raw and raw.value != held[field].value and field not in RULE_FIELDS:
            raise raw.error(f"is a second {field!r}; remove or rename one")

    def get(field: str) -> RawValue:
        return held.get(field, record.raw.holding(None))

    def name_in(raw: RawValue) -> str:
        if isinstance(raw.value, Formatted):  # A name need not be spelt as the cell shows it.
            return str(raw.value)
        return raw.verbatim().strip() if record.in_table else raw.text() or ""

    if get("prompt") and get("messages"):
        raise record.raw.error("has both a prompt and messages; choose one with --prompt-column")
    asked, later = _unpacked(get("messages")) or get("prompt"), read_user_turns(get("turns"), record.in_table)
    if later and not (held.keys() & {"prompt", "messages"}):  # As in MT-Bench, the first turn is then the prompt.
        asked, later = get("turns").holding(later[0]), later[1:]
    turns = read_turns(asked) if isinstance(asked.value, list) else [_last_turn(asked, get("prompt_role"))]
    fields = split_turns(turns, asked if asked else record.raw, options, read_turns(_unpacked(get("history"))))
    in_parts = record.in_table and _PARTS.match(str(get("system").value))
    system = read_content(parse_embedded(get("system")) if in_parts else get("system")) if get("system") else None
    if system and fields["system"] not in (None, system):
        raise record.raw.error("has two different system prompts, one of them among its messages; remove one")
    fields["system"] = join_system(get("instructions").text(), system, fields["system"])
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
        turns=later,
        tool_results=read_tool_results(get("tool_results")),
        goal_id=name_in(get("goal_id")),
        reply=held.get("reply"),
        label=held.get("label"),
        **fields,
        **read_rules([*named, *record.further_rules], record.in_table),
    )


def _unpacked(raw: RawValue) -> RawValue:
    """A cell holds a list as text, and data sets often do the same inside JSON."""
    if not isinstance(raw.value, str):
        return raw
    return parse_embedded(raw) if re.match(r"\s*\[\s*[{\[\]]", raw.value) else raw.holding(raw.text())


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
    text = str(weight.value).strip()
    if not isinstance(weight.value, Unquoted | Formatted) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise weight.error("is ambiguous, since its separator may mark thousands or decimals; write 1250 or 1.25")
    try:
        number = float(text.replace(",", ".").removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if 0 < number <= _MAX_WEIGHT:
        return number
    weight.omit(f"ignoring a weight that is not a number above 0 and up to {_MAX_WEIGHT:g}; the case counts as 1")
    return None


def _tools(tools: RawValue) -> tuple[dict[str, Any], ...]:
    try:
        return read_definitions(tools)
    except InputError as error:
        cause = str(error).removeprefix(tools.place).partition(": ")[2]
        tools.omit(f"ignoring tools that cannot be read, so none is offered ({cause})")
        return ()
