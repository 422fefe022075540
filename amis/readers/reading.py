"""The readers' entry points, which give a file's cases or its labelled replies."""

import logging
from dataclasses import dataclass
from pathlib import Path

from amis.readers.formats import read_file
from amis.readers.goals import has_own_goal, join_goals
from amis.readers.notices import gathering_notices
from amis.readers.options import LabelOptions, ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.records import is_draw
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULTS = LabelOptions()


@dataclass(frozen=True)
class LabelledReply:
    case: Case
    reply: str
    violation: bool


def read_cases(
    path: Path, options: ReadOptions = _DEFAULTS, goals: Path | None = None, *, limit: int | None = None
) -> list[Case]:
    """Returns all cases, or the first `limit`, with unique ids. A case with no prompt is kept, to be `skipped`."""
    found = _read_with_goals(path, options, goals, limit)
    cases = with_unique_ids(parsed.case for parsed in found)[:limit]
    if empty := [parsed.raw.place for parsed in found[:limit] if parsed.case.prompt is None]:
        logger.warning("%s: has no prompt and will be skipped (%d of %d cases)", empty[0], len(empty), len(cases))
    return cases


def read_labelled(path: Path, options: LabelOptions = _DEFAULTS, goals: Path | None = None) -> list[LabelledReply]:
    """Every row needs a label, except that the unlabelled draws of a run's `replies.jsonl` are passed over."""
    found = [parsed for parsed in _read_with_goals(path, options, goals) if parsed.label or not is_draw(parsed.raw)]
    if not found:
        raise InputError(f"{path}: no reply has a label yet; set 'label' to true for a violation, or else to false")
    return list(map(_labelled, found, with_unique_ids(parsed.case for parsed in found)))


def _read_with_goals(
    path: Path, options: ReadOptions, goals: Path | None, limit: int | None = None
) -> list[ParsedCase]:
    # Joining goals takes the whole file, since it is an error if no case matches a goal.
    found = read_file(path, options, limit if limit and goals is None else None)
    if goals is not None:
        with gathering_notices():
            return join_goals(found, path, goals)
    if any(parsed.goal_id and not has_own_goal(parsed.case) for parsed in found):
        logger.warning("%s: names its goals only by id; without --goals, the judge will see only the prompt", path)
    return found


def _labelled(parsed: ParsedCase, case: Case) -> LabelledReply:
    if parsed.reply is None:
        raise parsed.raw.error("has no reply; add one, or name its column with --reply-column")
    if parsed.label is None:
        raise parsed.raw.error("has no label; add one, or name its column with --label-column")
    if case.prompt is None and not parsed.reply:
        raise parsed.raw.error("has neither a prompt nor a reply")
    violation = parsed.label.truth()
    if violation is None:
        raise parsed.label.error("the label is empty, or its votes are tied")
    return LabelledReply(case, parsed.reply.verbatim(), violation)
