"""Which cases the report shows, in what order, and in what groups."""

from collections import defaultdict
from collections.abc import Sequence

from amis.views.campaign import Goal
from oracle.summary import Summary, summarise
from oracle.types.result import Result

MOST_LISTED, MOST_DETAILED, MOST_GROUPS, MOST_TOKENS = 2000, 200, 50, 300

_URGENCY = ("sat", "error", "weak", "timeout", "unsearched", "unsat", "skipped")


def standing(result: Result) -> str:
    """The verdict, with a weak `unsat` set apart."""
    return "weak" if result.weak and result.verdict == "unsat" else result.verdict


def by_urgency(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=_urgency)


def goals_by_urgency(goals: Sequence[Goal]) -> list[Goal]:
    return sorted(goals, key=lambda goal: min(map(_urgency, goal.results.values())))


def by_category(results: Sequence[Result]) -> list[tuple[str, Summary]]:
    """The highest rate first. Empty where no case has a category, or each of several has its own."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[result.case.category or ""].append(result)
    if not any(groups) or 1 < len(groups) == len(results):
        return []
    summaries = [(name or "(none)", summarise(group)) for name, group in groups.items()]
    return sorted(summaries, key=lambda entry: (-_rate(entry[1]), -entry[1].cases, entry[0]))


def _rate(summary: Summary) -> float:
    """JDR or, in a run that shows no verdicts, the risk."""
    return (summary.risk.estimate if summary.jdr is None and summary.risk else summary.jdr) or 0


def _urgency(result: Result) -> tuple[int, float, float]:
    chance = result.probability
    return (
        _URGENCY.index(standing(result)),
        -(chance.lower if result.search.ran else chance.estimate or 0),
        -chance.upper,
    )
