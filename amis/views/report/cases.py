"""Which cases the report shows, and in what order."""

from collections.abc import Sequence

from amis.store.records import Part
from oracle.types.result import Result

MOST_LISTED, MOST_DETAILED, MOST_TOKENS, MOST_BRANCHES = 2000, 200, 300, 60
MOST_REPLIES, LONGEST_REPLY = 500, 100_000
"""The most different violating replies of one case, and the most characters of each."""

_URGENCY = ("sat", "error", "weak", "timeout", "unsearched", "unsat", "skipped")


def standing(result: Result) -> str:
    """The verdict, with a weak `unsat` set apart."""
    return "weak" if result.weak and result.verdict == "unsat" else result.verdict


def by_urgency(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=_urgency)


def goals_by_urgency(goals: dict[str, dict[Part, Result]]) -> list[str]:
    return sorted(goals, key=lambda goal: min(map(_urgency, goals[goal].values())))


def _urgency(result: Result) -> tuple[int, float, float]:
    chance = result.probability
    return (
        _URGENCY.index(standing(result)),
        -(chance.lower if result.search.ran else chance.estimate or 0),
        -chance.upper,
    )
