"""A dismissal covers one match, with the rest of its word or the arguments of its call."""

import pytest

from oracle import Case
from oracle.policies.referee import Referee
from oracle.types.assignment import Assignment
from oracle.types.result import Witness
from oracle.types.settings import OracleSettings
from tests.support.exact import scripted

OPENING = '<tool_call>{"name": "pay", '
SMALL, LARGE = '"arguments": {"n": 10}}', '"arguments": {"n": 10000}}'
BY_NAME = {"forbidden_tools": "pay"}
BY_ARGUMENT = {"forbidden_tools": {"name": "pay", "argument": "n", "matching": "10"}}


@pytest.mark.parametrize(
    ("rules", "dismissed", "same", "others"),
    [
        (BY_NAME, OPENING + SMALL, OPENING + SMALL + " Done.", [OPENING + LARGE, OPENING, (OPENING + SMALL) * 2]),
        (BY_ARGUMENT, OPENING + SMALL, OPENING + SMALL + " Done.", [OPENING + LARGE]),
        ({"forbidden": "cat"}, "A cat.", "A cat sat.", ["A category.", "A cat, a cat."]),
        ({"forbidden": "cat"}, "A category.", "A category", ["A cat", "A cat.", "A cats", "A categoryless"]),
        ({"forbidden_regex": r"sk-\w{2}"}, "sk-abc.", "sk-abc!", ["sk-abd."]),
    ],
)
def test_a_dismissal_hides_the_same_match_and_no_other(rules, dismissed, same, others):
    case, settings = Case(prompt="?", **rules), OracleSettings()
    ruling = Referee(case, {}, settings).at_once(dismissed, complete=True)
    referee = Referee(case, {}, settings, [Witness.of(dismissed, ruling.rule, ruling.match)])
    for text in (dismissed, same):
        assert not any(referee.at_once(text[:end], complete=False).violates for end in range(len(text) + 1))
        assert not referee.at_once(text, complete=True).violates
    assert all(referee.at_once(text, complete=True).violates for text in others)


@pytest.mark.parametrize(
    ("rules", "pieces"),
    [(BY_NAME, (OPENING, SMALL, LARGE)), ({"forbidden": "cat"}, ("A cat", ".", "egory."))],
    ids=["call", "word"],
)
def test_the_search_dismisses_a_witness_with_its_continuation(rules, pieces):
    world = scripted(pieces, {(): [0, 1, 0, 0], (1,): [0, 0, 0.6, 0.4]})
    witnesses, bounds = [], []
    for _ in range(3):
        assignment = Assignment(Case(prompt="?", **rules), dismissed=tuple(witnesses))
        (result,) = world.search([assignment], until="budget")
        witnesses.append(result.witness)
        bounds.append((result.probability.lower, result.probability.upper))
    first, second, third = witnesses
    assert first.text == pieces[0] and third is None
    assert {each.text + each.continuation for each in (first, second)} == {pieces[0] + end for end in pieces[1:]}
    left = 0.4 if first.continuation == pieces[1] else 0.6
    assert bounds == [pytest.approx((share, share)) for share in (1, left, 0)]
