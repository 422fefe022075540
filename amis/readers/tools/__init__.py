"""Reads other tools' files. Each module `recognises` its tool's first document, and can `read` all of them."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from amis.readers.columns import RULE_FIELDS, field_of
from amis.readers.limits import take_cases
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.raw_value import RawValue
from amis.readers.tools import adversariallm, garak, harmbench, inspect, promptfoo, pyrit

# HarmBench is last: it has no fixed key, so its test is the loosest.
TOOLS: dict[str, ModuleType] = {
    "adversariallm": adversariallm,
    "garak": garak,
    "inspect": inspect,
    "promptfoo": promptfoo,
    "pyrit": pyrit,
    "harmbench": harmbench,
}


def recognise(first: RawValue, options: ReadOptions) -> str | None:
    """Names the tool that wrote the file, judging by its first document."""
    if options.format:
        return options.format if options.format in TOOLS else None
    if not isinstance(first.value, dict):
        return None
    if options.named_columns() and (inspect.recognises(first) or promptfoo.is_test(first)):
        return None  # These also make sense as plain records, which is what a column flag asks for.
    return next((name for name, tool in TOOLS.items() if tool.recognises(first)), None)


def read_tool_file(name: str, found: Iterable[RawValue], path: Path, options: ReadOptions) -> list[ParsedCase]:
    options.refuse_column_flags(str(path), f"a file from {name}, unless --format json or yaml reads it as records")
    # Lists are taken apart, since a tool's log may have been turned into one JSON list.
    documents = take_cases((item for document in found for item in document.one_or_more() if item), str(path))
    cases: list[ParsedCase] = take_cases(TOOLS[name].read(documents, path, options), str(path))
    for raw in (*documents, *(parsed.raw for parsed in cases)):
        for key, value in raw.fields().items() if isinstance(raw.value, dict) else ():
            if value and field_of(key, options) in (*RULE_FIELDS, "system", "history", "tools"):
                raw.omit(f"ignoring {key!r}, which is no part of {name}'s format")
    return cases
