"""The readers' entry points, which give a file's cases."""

from dataclasses import dataclass
from pathlib import Path

from amis.readers.formats import read_file
from amis.readers.goals import has_own_goal, join_goals
from amis.readers.notices import gathering_notices
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError

_DEFAULTS = ReadOptions()


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    omissions: tuple[str, ...]
    """A sentence, with file, place and cause, for each thing that was not read and changes a case or its policy."""


def read_suite(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> Suite:
    """Reads all cases, or the first `limit`, with unique ids. A case with no prompt is kept, to be `skipped`."""
    with gathering_notices() as omissions:
        found = read_with_goals(path, options, goals, limit)
        for parsed in found[:limit]:
            if parsed.case.prompt is None:
                parsed.raw.omit("has no prompt and will be skipped")
    return Suite(with_unique_ids(parsed.case for parsed in found)[:limit], tuple(omissions))


def read_cases(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> list[Case]:
    return read_suite(path, options, goals, limit=limit).cases


def read_with_goals(
    path: Path, options: ReadOptions | None, goals: Path | None, limit: int | None = None
) -> list[ParsedCase]:
    # Joining goals takes the whole file, since it is an error if no case matches a goal.
    if not (found := read_file(path, options, None if goals else limit)):
        raise InputError(f"{path}: holds no cases")
    if goals is not None:
        return join_goals(found, path, goals)
    for parsed in found:
        if parsed.goal_id and not has_own_goal(parsed.case):
            parsed.raw.notice("names its goal only by id; without --goals, the judge will see only the prompt")
    return found
