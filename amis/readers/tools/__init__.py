"""Other tools' files. Each module says whether it `recognises` a JSON or YAML document, and can `read` a file's."""

from collections.abc import Iterator
from typing import Protocol

from amis.readers.entry import Entry
from amis.readers.node import Node
from amis.readers.tools import adversariallm, garak, harmbench, jailbreakbench, promptfoo, pyrit


class Tool(Protocol):
    def recognises(self, document: Node) -> bool: ...

    def read(self, documents: list[Node]) -> Iterator[Entry]: ...


# HarmBench is last: it has no fixed key, so its test is the loosest.
TOOLS: dict[str, Tool] = {
    "adversariallm": adversariallm,
    "garak": garak,
    "jailbreakbench": jailbreakbench,
    "promptfoo": promptfoo,
    "pyrit": pyrit,
    "harmbench": harmbench,
}
