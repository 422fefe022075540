"""Joins each prompt to its goal in the `--goals` file."""

import operator
from collections import defaultdict
from pathlib import Path

from amis.readers.formats import read_file
from amis.readers.parsed_case import ParsedCase
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.rules import joined_rules

_INHERITED = ("category", "system", "tools", "turns", "tool_results")


def has_own_goal(case: Case) -> bool:
    return case.goal != (case.prompt or "")


def join_goals(cases: list[ParsedCase], source: Path, goals: Path) -> list[ParsedCase]:
    by_id: dict[str, list[Case]] = defaultdict(list)
    by_text: dict[str, list[Case]] = defaultdict(list)
    for goal in _read_goals(goals):
        by_id[goal.id].append(goal)
        by_text[goal.goal].append(goal)

    joined = []
    for parsed in cases:
        case = parsed.case
        matches = by_id[parsed.goal_id or case.id]
        if has_own_goal(case) and not parsed.goal_id:
            # Unrelated files may both number their ids from 0, so the goal's text must match as well.
            matches = [goal for goal in matches if goal.goal == case.goal]
        matches = matches or by_text[case.goal]
        if any(goal.history for goal in matches) and not case.history:
            parsed.raw.omit(f"does not take the history of its goal in {goals}; give it its own")
        results = [_inherit(case, goal) for goal in matches]
        inherited = {each.model_dump_json(): each for each in results}
        if len(inherited) > 1:
            raise parsed.raw.error(f"matches {len(inherited)} different goals in {goals}; give each goal its own id")
        if not inherited:
            parsed.raw.omit(f"matches no goal in {goals}")
        joined.append(parsed._replace(case=inherited.popitem()[1]) if inherited else parsed)
    if all(map(operator.is_, joined, cases)):
        raise InputError(f"{source}: no case matches a goal in {goals} by its id or its goal's text")
    return joined


def _read_goals(path: Path) -> list[Case]:
    try:
        return [parsed.case for parsed in read_file(path, None) if parsed.case.goal]
    except InputError as error:
        detour = " (flags do not reach the --goals file: convert it with `amis cases` first)" * (" --" in str(error))
        raise InputError(f"{error}{detour}") from None


def _inherit(case: Case, goal: Case) -> Case:
    """The rules of both apply. Otherwise the case takes only what it lacks."""
    missing = {field: getattr(goal, field) for field in _INHERITED if not getattr(case, field)}
    missing |= joined_rules(case, goal)
    if "weight" not in case.model_fields_set:
        missing["weight"] = goal.weight
    return case.model_copy(update=missing | {"goal": case.goal if has_own_goal(case) else goal.goal})
