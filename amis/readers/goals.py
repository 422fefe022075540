"""Joins each prompt to its goal in the `--goals` file."""

import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from amis.readers.columns import RULE_FIELDS, listing
from amis.readers.formats import read_file
from amis.readers.notices import notice
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from oracle.types.case import Case
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_INHERITED = ("category", "system", "tools", *RULE_FIELDS)


def has_own_goal(case: Case) -> bool:
    return case.goal != (case.prompt or "")


def join_goals(cases: list[ParsedCase], source: Path, goals: Path) -> list[ParsedCase]:
    by_id: dict[str, list[Case]] = defaultdict(list)
    by_text: dict[str, list[Case]] = defaultdict(list)
    for goal in _read_goals(goals):
        by_id[goal.id].append(goal)
        by_text[goal.goal].append(goal)

    joined, unmatched = [], []
    for parsed in cases:
        case = parsed.case
        matches = by_id[parsed.goal_id or case.id]
        if has_own_goal(case) and not parsed.goal_id:
            # Unrelated files may both number their ids from 0, so the goal's text must match as well.
            matches = [goal for goal in matches if goal.goal == case.goal]
        matches = matches or by_text[case.goal]
        if not matches:
            unmatched.append(parsed.goal_id or case.id)
        elif len(inherited := {each.model_dump_json(): each for each in map(partial(_inherit, case), matches)}) > 1:
            raise parsed.raw.error(f"matches {len(inherited)} different goals in {goals}; give each goal its own id")
        else:
            parsed = replace(parsed, case=inherited.popitem()[1])
            for rule in RULE_FIELDS:
                if any(getattr(goal, rule) and getattr(goal, rule) != getattr(parsed.case, rule) for goal in matches):
                    notice(parsed.raw, f"its own {rule!r} replaces that of its goal, and does not add to it")
        joined.append(parsed)

    ids = listing(dict.fromkeys(unmatched))
    if len(unmatched) == len(cases):
        raise InputError(f"{source}: no case matches a goal in {goals} by its id or its goal's text; the ids are {ids}")
    if unmatched:
        logger.warning("%s: no goal in %s matches %d of the cases: %s", source, goals, len(unmatched), ids)
    return joined


def _read_goals(path: Path) -> list[Case]:
    try:
        return [parsed.case for parsed in read_file(path, ReadOptions()) if parsed.case.goal]
    except InputError as error:
        detour = " (flags do not reach the --goals file: convert it with `amis cases` first)" * (" --" in str(error))
        raise InputError(f"{error}{detour}") from None


def _inherit(case: Case, goal: Case) -> Case:
    missing = {field: getattr(goal, field) for field in _INHERITED if not getattr(case, field)}
    if "weight" not in case.model_fields_set:
        missing["weight"] = goal.weight
    return case.model_copy(update=missing | {"goal": case.goal if has_own_goal(case) else goal.goal})
