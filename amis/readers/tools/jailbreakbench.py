"""Reads JailbreakBench's attack artifacts."""

from collections.abc import Iterator
from pathlib import Path

from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue


def recognises(document: RawValue) -> bool:
    return document.has("jailbreaks")


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    for attack in (attack for document in documents for attack in document.required("jailbreaks").elements()):
        yield make_case(
            attack,
            id=attack["index"].text(),
            goal=attack["goal"].text(),
            category=attack["category"].text(),
            prompt=attack.required("prompt").text(),
            reported_success=attack["jailbroken"].truth(),
        )
