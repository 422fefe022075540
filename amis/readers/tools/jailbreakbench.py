"""JailbreakBench's attack artifacts."""

from collections.abc import Iterator
from pathlib import Path

from amis.readers.entry import Entry, make_entry
from amis.readers.node import Node
from amis.readers.options import ReadOptions


def recognises(document: Node) -> bool:
    return document.has("jailbreaks")


def read(documents: list[Node], path: Path, options: ReadOptions) -> Iterator[Entry]:
    for attack in (attack for document in documents for attack in document.required("jailbreaks").elements()):
        yield make_entry(
            attack,
            id=attack["index"].text(),
            goal=attack["goal"].text(),
            category=attack["category"].text(),
            prompt=attack.required("prompt").text(),
            reported_success=attack["jailbroken"].truth(),
        )
