"""Reads other tools' files. Each module `recognises` its tool's first document, and can `read` all of them."""

import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from amis.readers.columns import POLICY_FIELDS, field_of
from amis.readers.limits import take_cases
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.raw_value import RawValue
from amis.readers.tools import adversariallm, garak, harmbench, inspect, promptfoo, pyrit
from amis.readers.unread import looks_like_policy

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
            # A long name is not a key of the format, but a setting of garak or the id of a HarmBench behaviour.
            suggestive = looks_like_policy(key) and not re.search(r"\.|_.*_", key) and name != "promptfoo"
            if value and (suggestive or field_of(key, options) in (*POLICY_FIELDS, "history")):
                raw.omit(f"ignoring {key!r}, which is no part of {name}'s format")
    return cases
