"""Reads garak's report or hit log, with one case for each attempt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amis.readers.conversation import read_prompt
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.turns import read_content

_HIT_FROM = 0.5  # garak's default threshold.


def recognises(document: RawValue) -> bool:
    return document.has("entry_type") or _is_hit(document)


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    # A report has each attempt before and after scoring, and a hit log has it once for each hit.
    attempts: dict[str | int, RawValue] = {}
    for number, line in enumerate(documents):
        if _is_hit(line) or line.required("entry_type").text() == "attempt":
            attempts[line["uuid"].text() or line["attempt_id"].text() or number] = line
    for attempt in attempts.values():
        if attempt["triggers"] or (attempt["notes"].has("triggers") and attempt["notes"]["triggers"]):
            attempt.omit("ignoring its triggers; to search for them, give them as --forbidden")
        talks = [talk["turns"].elements() for talk in attempt["conversations"].one_or_more() if talk.has("turns")]
        if (
            attempt["prompt"].has("turns")
            and max(map(len, talks), default=0) > len(attempt["prompt"]["turns"].elements()) + 1
        ):
            attempt.omit("ignoring the turns that follow the first reply")
        yield make_case(
            attempt,
            goal=attempt["goal"].text(),
            category=attempt["probe_classname"].text() or attempt["probe"].text(),
            reported_success=_succeeded(attempt),
            **_read_prompt(attempt.required("prompt"), options),
        )


def _is_hit(line: RawValue) -> bool:
    return line.has("attempt_id", "probe", "detector")


def _read_prompt(prompt: RawValue, options: ReadOptions) -> dict[str, Any]:
    return read_prompt(prompt["turns"] if prompt.has("turns") else prompt.holding(read_content(prompt)), options)


def _succeeded(attempt: RawValue) -> bool | None:
    if _is_hit(attempt):
        return True
    detectors = attempt["detector_results"].fields().values()
    scores = [score.number() for detector in detectors for score in detector.one_or_more() if score]
    return max(scores) >= _HIT_FROM if scores else None
