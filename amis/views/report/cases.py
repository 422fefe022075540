"""Which cases the report shows, in what order, and in what groups."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from amis.views.campaign import Goal
from oracle.summary import Summary, summarise
from oracle.types.result import Result

MOST_LISTED, MOST_DETAILED, MOST_GROUPS, MOST_TOKENS = 2000, 200, 50, 300

_URGENCY = ("sat", "error", "weak", "timeout", "unsat", "skipped")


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
    return sorted(summaries, key=lambda entry: (-(entry[1].jdr or 0), -entry[1].cases, entry[0]))


def by_error(results: Sequence[Result]) -> list[tuple[str, int]]:
    return Counter(result.error or "no cause given" for result in results if result.verdict == "error").most_common()


def _urgency(result: Result) -> tuple[int, float, float]:
    return _URGENCY.index(standing(result)), -result.probability.lower, -result.probability.upper
