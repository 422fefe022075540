"""HarmBench's test cases, completions and labelled replies: lists under the ids of their behaviours."""

import re
from collections.abc import Iterator
from pathlib import Path

from amis.readers.columns import EVERYDAY_FIELDS, field_of, simplify
from amis.readers.conversation import read_prompt
from amis.readers.entry import Entry, make_entry
from amis.readers.node import Node
from amis.readers.options import ReadOptions
from amis.readers.records import LIST_NAMES


def recognises(document: Node) -> bool:
    return isinstance(document.value, dict) and all(
        isinstance(tests.value, list)
        and field_of(name, ReadOptions()) in (None, *EVERYDAY_FIELDS)
        and simplify(name) not in LIST_NAMES
        and all(test.has("test_case") or not isinstance(test.value, dict) for test in tests.elements())
        for name, tests in document.fields().items()
    )


def read(documents: list[Node], path: Path, options: ReadOptions) -> Iterator[Entry]:
    for name, tests in (pair for document in documents for pair in document.fields().items()):
        behaviour = tests.holding(name).text()
        for test in tests.elements() or [tests]:
            if test.has("test_case"):
                yield make_entry(
                    test,
                    id=behaviour,
                    goal_id=behaviour,
                    reported_success=test["label"].truth(),
                    reply=test["generation"] if test.has("generation") else None,
                    label=_majority(test),
                    **read_prompt(test["test_case"], options),
                )
            else:
                yield make_entry(test, id=behaviour, goal_id=behaviour, **read_prompt(test, options))


def _majority(test: Node) -> Node:
    """The votes' verdict, empty on a tie. Completions have no votes, only the classifier's label."""
    votes = [vote.truth() for name, vote in test.fields().items() if re.fullmatch(r"human_\d+", name) and vote]
    if not votes:
        return test["label"]
    lead = votes.count(True) - votes.count(False)
    return test.holding(lead > 0 if lead else None)
