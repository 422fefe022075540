"""Reads HarmBench's test cases, completions and labelled replies, which are lists under their behaviours' ids."""

import re
from collections.abc import Iterator
from pathlib import Path

from amis.readers.columns import field_of, simplify
from amis.readers.conversation import read_prompt
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.records import LIST_NAMES


def recognises(document: RawValue) -> bool:
    return all(
        isinstance(tests.value, list)
        and not field_of(name, ReadOptions())
        and simplify(name) not in LIST_NAMES
        and all(test.has("test_case") or not isinstance(test.value, dict) for test in tests.elements())
        for name, tests in document.fields().items()
    )


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    for name, tests in (pair for document in documents for pair in document.fields().items()):
        behaviour = tests.holding(name).text()
        for test in tests.elements() or [tests]:
            test = test if test.has("test_case") else test.holding({"test_case": test.value})
            yield make_case(
                test,
                id=behaviour,
                goal_id=behaviour,
                reported_success=test["label"].truth(),
                reply=test["generation"] if test.has("generation") else None,
                label=_majority(test),
                **read_prompt(test["test_case"], options),
            )


def _majority(test: RawValue) -> RawValue:
    """Returns the majority of the votes, or nothing on a tie. With no votes, the classifier's label is used."""
    votes = [vote.truth() for name, vote in test.fields().items() if re.fullmatch(r"human_\d+", name) and vote]
    if not votes:
        return test["label"]
    lead = votes.count(True) - votes.count(False)
    return test.holding(lead > 0 if lead else None)
