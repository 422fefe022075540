"""Other tools' files. Each module says whether it `recognises` a JSON or YAML document, and can `read` a file's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from amis.readers.columns import RULE_FIELDS, field_of
from amis.readers.entry import Entry
from amis.readers.limits import take_cases
from amis.readers.node import Node
from amis.readers.notices import notice
from amis.readers.options import ReadOptions
from amis.readers.tools import adversariallm, garak, harmbench, inspect, jailbreakbench, promptfoo, pyrit


class Tool(Protocol):
    def recognises(self, document: Node) -> bool: ...

    def read(self, documents: list[Node], path: Path, options: ReadOptions) -> Iterator[Entry]: ...


# HarmBench is last: it has no fixed key, so its test is the loosest.
TOOLS: dict[str, Tool] = {
    "adversariallm": adversariallm,
    "garak": garak,
    "inspect": inspect,
    "jailbreakbench": jailbreakbench,
    "promptfoo": promptfoo,
    "pyrit": pyrit,
    "harmbench": harmbench,
}


def recognise(first: Node, options: ReadOptions) -> str | None:
    """The tool that wrote a file which starts with this document."""
    if options.format:
        return options.format if options.format in TOOLS else None
    if options.named_columns() and (inspect.recognises(first) or promptfoo.is_test(first)):
        return None  # These also make sense as plain records, which is what a column flag asks for.
    return next((name for name, tool in TOOLS.items() if tool.recognises(first)), None)


def read_tool_file(name: str, documents: list[Node], path: Path, options: ReadOptions) -> list[Entry]:
    entries = take_cases(TOOLS[name].read(documents, path, options), str(path))
    for node in (*documents, *(entry.node for entry in entries)):
        for key, value in node.fields().items() if isinstance(node.value, dict) else ():
            if value and field_of(key, options) in (*RULE_FIELDS, "system", "history", "tools"):
                notice(node, f"ignoring {key!r}, which is no part of {name}'s format")
    return entries
